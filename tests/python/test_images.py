"""Image files give Pillow's pixels, and folders as people unpack them give their classes."""

import base64
import io
import struct
import urllib.error
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import shoal
from shoal.data import decode_image

ORIENTATION = 0x0112
QUICK = {"width": 4, "hidden": 16, "batch": 8, "epochs": 12, "lr": 0.01}
MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "JPEG": ["L", "RGB", "CMYK"],
    "WEBP": ["L", "RGB", "RGBA"],
    "BMP": ["1", "L", "P", "RGB", "RGBA"],
    "TIFF": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"],
    "GIF": ["1", "L", "P", "RGB"],
}
OPTIONS = {
    "PNG": [{}, {"bits": 4}],
    "JPEG": [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2, "progressive": True}],
    "WEBP": [{}, {"lossless": True}],
    "BMP": [{}],
    "TIFF": [{}, {"compression": "tiff_lzw", "strip_size": 100}, {"compression": "packbits"}],
    "GIF": [{"interlace": False}, {"interlace": True}],
}


def noise(seed, mode="RGB", size=(19, 23)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).convert(mode)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def assert_as_in_pillow(content):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    for channels, mode in ((1, "L"), (3, "RGB")):
        # Pillow has no way from inks to grey but through RGB.
        expected = np.atleast_3d(upright.convert("RGB").convert(mode))
        assert_allclose(np.asarray(decode_image(content, channels), int), expected, atol=1)


def png(samples, kind, *chunks, interlaced=False):
    """Pillow writes neither 16-bit colour nor interlacing."""

    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    adam7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    passes = [samples[y::down, x::across] for y, down, x, across in adam7] if interlaced else [samples]
    rows = b"".join(
        b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for part in passes for row in part
    )
    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], 8 * samples.itemsize, kind, 0, 0, interlaced)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind, modes in MODES.items() for mode in modes])
def test_each_format_mode_and_orientation_gives_pillows_pixels(kind, mode):
    for seed, options in enumerate(OPTIONS[kind]):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[ORIENTATION] = orientation
            assert_as_in_pillow(encoded(noise(seed, mode), kind, exif=exif, **options))


def bmp(bits, compression, pixels):
    """Of 6 by 2 pixels. Pillow writes neither run lengths nor, with a compression of None, OS/2's header."""
    colours = (
        np.random.default_rng(0)
        .integers(0, 256, (2**bits, 3 if compression is None else 4), np.uint8)
        .tobytes()
    )
    if compression is None:
        header = struct.pack("<IHHHH", 12, 6, 2, 1, bits)
    else:
        header = struct.pack("<IiiHHI20x", 40, 6, 2, 1, bits, compression)
    start = 14 + len(header) + len(colours)
    return b"BM" + struct.pack("<I4xI", start + len(pixels), start) + header + colours + pixels


def test_rarer_files_give_pillows_pixels():
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    exif = Image.Exif()
    exif[ORIENTATION] = 8
    animated = {"save_all": True, "append_images": [noise(1)]}
    colour = np.asarray(noise(2))
    deep = np.random.default_rng(3).integers(0, 65536, (19, 23, 3), np.uint16)
    # The luminance of a 4:2:0 file as 4x1 blocks: another image, in a sampling that is seldom written.
    wide = encoded(noise(0, size=(32, 32)), "JPEG", subsampling=2).replace(
        b"\x01\x22\x00\x02", b"\x01\x41\x00\x02"
    )
    assert b"\x01\x41\x00\x02" in wide
    for content in [
        *(encoded(noise(0), kind, xmp=xmp) for kind in ("JPEG", "WEBP")),
        *(encoded(noise(0), kind, **animated) for kind in ("GIF", "WEBP", "TIFF", "PNG")),
        encoded(noise(0), "TIFF", compression="jpeg"),
        encoded(noise(0, "1"), "TIFF", compression="group4"),
        encoded(noise(0), "TIFF", big_tiff=True),
        encoded(noise(0), "JPEG", keep_rgb=True),
        wide,
        bmp(8, None, bytes(range(240, 256))),
        bmp(4, 0, bytes(range(100, 108))),
        bmp(8, 1, bytes([3, 7, 0, 3, 1, 2, 3, 0, 0, 0, 6, 255, 0, 0, 0, 1])),
        bmp(4, 2, bytes([2, 0x7A, 0, 4, 0x12, 0x34, 0, 0, 6, 0xF1, 0, 0, 0, 1])),
        png(colour, 2, (b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif.tobytes().hex().encode())),
        png(colour, 2, (b"gAMA", struct.pack(">I", 100_000))),
        png(colour, 2, interlaced=True),
        png(deep, 2, interlaced=True),
    ]:
        assert_as_in_pillow(content)
    assert decode_image(png(np.array([[[255, 0, 0]]], np.uint8), 2), 1).item() == 76


@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 65535), ("u2", 4095), (">u2", 1023), ("i4", 65535), ("f4", 1), ("f4", 1.02)]
)
def test_deep_images_fill_the_range_of_their_bits(dtype, white):
    grey = np.asarray(ImageOps.autocontrast(noise(0, "L")))
    image = Image.fromarray((grey * (white / 255)).astype(dtype))
    for kind in ["TIFF", *["PNG"] * ("u2" in dtype)]:
        assert_allclose(np.asarray(decode_image(encoded(image, kind)))[..., 0].astype(int), grey, atol=1)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_stays_visible(kind, ink, ground):
    drawn = np.eye(8, dtype=bool)
    pixels = np.dstack([np.full((8, 8, 3), ink), 255 * drawn]).astype(np.uint8)
    content = encoded(Image.fromarray(pixels), kind, lossless=True)
    assert_array_equal(np.asarray(decode_image(content, 1))[..., 0], np.where(drawn, ink, ground))


@pytest.mark.parametrize("kind", MODES)
def test_a_file_that_ends_early_is_refused(kind):
    content = encoded(noise(0), kind)
    with pytest.raises(shoal.DataLoss, match="cannot be decoded"):
        decode_image(content[: len(content) * 2 // 3])


def bar(name, seed):
    """A bright bar, flat or tall, somewhere on noise."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 50, (16, 16), np.uint8)
    pixels[(at := random.integers(2, 12)) : at + 3] = 220
    return pixels if name == "flat" else pixels.T.copy()


def write_classes(folder, count=10, first=0, make=Image.fromarray, suffixes=(".png",)):
    for name in ("flat", "tall"):
        (folder / name).mkdir(parents=True)
        for seed in range(first, first + count):
            make(bar(name, seed)).save(folder / name / f"{seed}{suffixes[seed % len(suffixes)]}")
    return folder


def train(data, out, **options):
    lines = []
    scores = shoal.tasks.train("cnn", data=data, out=out, log=lines.append, **(QUICK | options))
    return scores, "\n".join(lines)


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        ("Training", "Testing"),
        ("pets/train", "pets/valid"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Set", "testset"),
        ("train", "kept_back"),
    ],
)
def test_parts_are_found_in_any_spelling_and_wrapping(training, validation, tmp_path):
    write_classes(tmp_path / "data" / training, 4)
    write_classes(tmp_path / "data" / validation, 3, first=4)
    (
        unlabelled := (
            tmp_path / "data" / training.split("/")[0] if "pets" in training else tmp_path / "data"
        )
        / "dev/dev"
    ).mkdir(parents=True)
    noise(0).save(unlabelled / "0.png")
    _, log = train(tmp_path / "data", tmp_path / "run", epochs=1)
    assert "8 images of 16x16x1 in 2 classes, and 6 images to validate" in log
    assert 'Classes: "flat", "tall".' in log and "train and validate: 1 image" in log


def test_folders_that_hold_no_classes_are_refused(tmp_path):
    data = write_classes(tmp_path / "data", 3)
    (data / "flat").rename(data / "train")
    assert 'Classes: "tall", "train".' in train(data, tmp_path / "railway", epochs=1)[1]
    (data / "tall").rename(data / "test")
    write_classes(tmp_path / "other/train").with_name("samples").symlink_to(data / "test")
    for folder in (data, tmp_path / "other"):
        with pytest.raises(shoal.InvalidArgument, match="train is named like a part of the data"):
            train(folder, tmp_path / "run")
    (data / "test").rename(tmp_path / "away")
    with pytest.raises(shoal.InvalidArgument, match='only the class "train"'):
        train(data, tmp_path / "run")


def test_images_are_known_by_content_and_what_is_left_out_is_counted(tmp_path):
    data = write_classes(tmp_path / "data", 40, suffixes=(".png", ".bmp", ".tif", ".jfif", ".gif"))
    (data / "flat/0.png").rename(data / "flat/no_extension")
    (data / "flat/notes.txt").write_text("BMW 3")
    # Only one image has colour, and the sample misses it.
    noise(0, size=(16, 16)).save(data / "flat/1.bmp")
    (data / "tall/0.png").write_bytes(b"<html>")
    with pytest.raises(shoal.InvalidArgument, match=r"tall/0\.png.*skip_bad_images"):
        train(data, tmp_path / "run")
    _, log = train(data, tmp_path / "run", skip_bad_images=True, epochs=1)
    for line in ("images of 16x16x3", "no images: 1 file", "notes.txt", "Skipped 1 bad image"):
        assert line in log
    predicted = shoal.tasks.predict(
        tmp_path / "run", data=[data / "tall", data / "flat/*"], skip_bad_images=True
    )
    assert len(predicted["file"]) == 80
    assert [
        file for file, name in zip(predicted["file"], predicted["prediction"], strict=True) if not name
    ] == [str(data / "tall/0.png")]


def test_dim_images_keep_one_scale_in_training_predict_and_serve(tmp_path, served):
    def dim(pixels):
        return Image.fromarray(pixels.astype(np.uint16) * 16)

    scores, _ = train(write_classes(tmp_path / "data", 20, make=dim), tmp_path / "run")
    assert scores["val_accuracy"] == 1
    # By itself this image would be scaled four times as much as those that trained.
    dim(bar("tall", 99) // 4).save(tmp_path / "dark.png")
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    Image.fromarray(bar("flat", 99)).resize((40, 40)).save(tmp_path / "turned.jpg", exif=exif)
    files = [tmp_path / "dark.png", tmp_path / "turned.jpg"]
    predicted = shoal.tasks.predict(tmp_path / "run", data=files)
    assert predicted["prediction"][1] == "tall"
    pixels = (bar("tall", 99) // 4 * (16 * 255 / 4095)).round().tolist()
    rows = [{"b64": base64.b64encode(file.read_bytes()).decode()} for file in files]
    *answers, of_pixels = served("run", {"instances": [*rows, pixels]})["predictions"]
    assert_allclose(np.max(answers, 1), predicted["probability"], atol=1e-5)
    assert_allclose(answers[0], of_pixels, atol=1e-6)
    for wrong in ("no base64!", base64.b64encode(b"GIF89a").decode()):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            served("run", {"instances": [{"b64": wrong}]})


def test_augmentation_keeps_the_bits_on_any_devices_and_through_a_resume(tmp_path):
    data = write_classes(tmp_path / "data")
    same = {"shards": 2, "final_lr_fraction": 1, "augment": ["crop", "flip", "colour"]}
    train(data, tmp_path / "whole", epochs=4, devices=1, **same)
    train(data, tmp_path / "parts", epochs=2, devices=2, **same)
    train(data, tmp_path / "parts", epochs=4, resume=True, **same)
    train(data, tmp_path / "plain", epochs=4, **(same | {"augment": None}))
    whole, parts, plain = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts", "plain")
    )
    assert whole == parts != plain
    with pytest.raises(shoal.InvalidArgument, match="cannot resume"):
        train(data, tmp_path / "plain", epochs=5, resume=True, **same)
