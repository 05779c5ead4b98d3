"""The peer of `shoal serve`: a trained mlp in PyTorch, behind FastAPI and uvicorn."""

import os

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from safetensors.torch import load_file


def load_mlp(file: str) -> torch.nn.Module:
    weights = load_file(file)
    layers: list[torch.nn.Module] = []
    for index in range(len(weights) // 2):
        weight, bias = (weights[f"model.layers.{index}.{name}"] for name in ("weight", "bias"))
        layer = torch.nn.Linear(*weight.shape)
        layer.load_state_dict({"weight": weight.T, "bias": bias})
        layers += [layer, torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1], torch.nn.Softmax(dim=1)).eval()


torch.set_num_threads(1)
model = load_mlp(os.environ["WEIGHTS"])
app = FastAPI()


# FastAPI at its fastest: no validation, no encoder and no thread pool.
async def predict(request: Request) -> JSONResponse:
    instances = (await request.json())["instances"]
    with torch.inference_mode():
        probabilities = model(torch.tensor(instances, dtype=torch.float32) / 255)
    return JSONResponse({"predictions": probabilities.tolist()})


app.add_api_route("/v1/models/model:predict", predict, methods=["POST"])
