"""Writes the samples in this folder with NumPy and Pillow, so that the readers meet other programs' files."""

from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent


def main() -> None:
    counting = np.arange(6).reshape(2, 3)
    np.save(HERE / "counting.npy", counting.astype("<f4"))
    types = ["u1", "i1", "<i2", ">u2", ">i4", "<u4", "<i8", "<u8", "<f2", ">f8"]
    arrays = {name.lstrip("<>"): counting.astype(name) for name in types}
    np.savez_compressed(HERE / "counting.npz", fortran=np.asfortranarray(counting), **arrays)
    np.save(HERE / "strings.npy", np.array(["a", "b"]))
    labels = np.arange(40) % 2
    np.savez_compressed(HERE / "examples.npz", X=np.stack([labels, 1 - labels], axis=1) * 2.0, y=labels)

    rows, columns = np.mgrid[:8, :12]
    ramp = Image.fromarray(np.stack([20 * columns, 30 * rows, 0 * rows + 90], axis=2).astype("u1"))
    ramp.save(HERE / "ramp.png")
    ramp.save(HERE / "ramp.jpg", quality=98, subsampling=0)
    exif = Image.Exif()
    exif[0x0112] = 6
    ramp.convert("CMYK").save(HERE / "turned.jpg", exif=exif, progressive=True)
    ramp.save(HERE / "ramp.webp", exif=exif)
    ramp.save(HERE / "ramp.tif", compression="tiff_lzw")
    palette = ramp.quantize(16)
    palette.save(HERE / "palette.tif")
    palette.save(HERE / "palette.bmp")
    palette.save(HERE / "palette.gif", transparency=3)
    Image.fromarray((20 * 257 * columns).astype("u2")).save(HERE / "grey16.png")


if __name__ == "__main__":
    main()
