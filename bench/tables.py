"""Scores the default mlp on tables against scikit-learn's boosted trees with target encoding.

Each seed holds a quarter of a table out as a file that neither contestant sees before it is scored.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

TARGET = "target"


def generated(seed: int) -> pd.DataFrame:
    """The log-odds are the effects of two categories, of 3,000 and 20,000 values, and of four numbers."""
    random, rows = np.random.default_rng(seed), 200_000
    table = pd.DataFrame(random.standard_normal((rows, 4)).round(3), columns=list("abcd"))
    odds = table.a + table.b * table.c + np.sin(2 * table.d)
    for name, count in (("shop", 3000), ("product", 20_000)):
        codes = random.integers(count, size=rows)
        table[name] = [f"{name[0]}{code}" for code in codes]
        odds += 1.2 * random.standard_normal(count)[codes]
    return table.assign(**{TARGET: (odds + random.logistic(size=rows) > 0).astype(int)})


def bundled(name: str) -> Callable[[int], pd.DataFrame]:
    return lambda _: getattr(datasets, f"load_{name}")(as_frame=True).frame


TABLES = {"generated": generated} | {
    name: bundled(name) for name in ("diabetes", "wine", "breast_cancer", "digits")
}


def score_of_trees(training: pd.DataFrame, test: pd.DataFrame, regresses: bool, seed: int) -> float:
    trees = ensemble.HistGradientBoostingRegressor if regresses else ensemble.HistGradientBoostingClassifier
    encoder = make_column_transformer(
        (TargetEncoder(), make_column_selector(dtype_exclude="number")), remainder="passthrough"
    )
    model = make_pipeline(encoder, trees(random_state=seed)).fit(
        training.drop(columns=TARGET), training[TARGET]
    )
    if regresses:
        return float(model.score(test.drop(columns=TARGET), test[TARGET]))
    odds = model.predict_proba(test.drop(columns=TARGET))
    return float(
        metrics.roc_auc_score(test[TARGET], odds[:, 1] if odds.shape[1] == 2 else odds, multi_class="ovr")
    )


def score_of_shoal(shoal: Path, training: pd.DataFrame, test: pd.DataFrame, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        training.to_csv(Path(folder) / "train.csv", index=False)
        test.to_csv(Path(folder) / "test.csv", index=False)
        for words in (
            f"train mlp --data train.csv --target {TARGET} --seed {seed} --out run",
            "eval run --data test.csv",
        ):
            printed = subprocess.run(
                [shoal, *words.split()], cwd=folder, capture_output=True, text=True, check=True
            ).stdout
    figures = dict(line.split(": ") for line in printed.splitlines())
    return float(figures.get("auc") or figures["r2"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shoal", type=Path, default=Path("build/release/bin/shoal"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print("| Table | Figure | Shoal | Boosted trees |\n|---|---|--:|--:|")
    for name in options.tables:
        regresses, ours, theirs = name == "diabetes", [], []
        for seed in range(options.seeds):
            table = TABLES[name](seed)
            test = table.sample(frac=0.25, random_state=seed)
            training = table.drop(index=test.index)
            ours.append(score_of_shoal(options.shoal.resolve(), training, test, seed))
            theirs.append(score_of_trees(training, test, regresses, seed))
        means = " | ".join(f"{statistics.mean(scores):.3f}" for scores in (ours, theirs))
        print(f"| {name} | {'R²' if regresses else 'AUC'} | {means} |", flush=True)


if __name__ == "__main__":
    main()
