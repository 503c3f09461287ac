"""Tell what a file is from its content, so that a refusal can name the true cause."""

import re
import tarfile
import zipfile
from enum import StrEnum
from pathlib import Path

SNIFFED = 512


class Kind(StrEnum):
    """Each value completes the sentence "This file is ..."."""

    PYTORCH = "a PyTorch checkpoint"
    SAFETENSORS = "a safetensors file"
    PICKLE = "a pickle"
    TORCHSCRIPT = "a TorchScript model"
    PROGRAM = "a model from torch.export"
    ONNX = "an ONNX model"
    TFLITE = "a TensorFlow Lite model"
    KERAS = "a Keras model"
    HDF5 = "an HDF5 file"
    MATLAB = "a MATLAB file"
    NPZ = "an .npz file"
    NPY = "a single NumPy array"
    PARQUET = "a Parquet file"
    ARROW = "an Arrow file"
    IDX = "an IDX file"
    SPREADSHEET = "an Excel workbook"
    PICTURE = "a picture"
    ARCHIVE = "an archive, which must be unpacked first"
    PAGE = "a web page. Download the file itself, not the page that links to it"
    POINTER = "only a pointer to a file in Git LFS. Fetch that with git lfs pull"
    CUT_OFF = "cut off. Copy or download it again"
    TEXT = "a text file"
    UNKNOWN = "in a format that is not known"


SIGNATURES = {
    Kind.SAFETENSORS: rb".{4}\0{4}\{",
    Kind.PAGE: rb"(?i)(\xef\xbb\xbf)?\s*<(!|html|\?xml|head)",
    Kind.POINTER: rb"version https://git-lfs",
    Kind.PYTORCH: rb"\x80[\2-\5](\x95.{8})?\x8a\nl\xfc\x9cF",  # before PyTorch 1.6
    Kind.PICKLE: rb"\x80[\2-\5]|\(dp\d",
    Kind.TFLITE: rb".{4}TFL3",
    Kind.HDF5: rb"\x89HDF",
    Kind.MATLAB: rb"MATLAB \d",
    Kind.NPY: rb"\x93NUMPY",
    Kind.PARQUET: rb"PAR1",
    Kind.ARROW: rb"\xff{4}|ARROW1",
    Kind.IDX: rb"\0\0[\x08\x09\x0b-\x0e][\1-\4]",
    Kind.PICTURE: rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP|II\*\0|MM\0\*",
    Kind.ARCHIVE: rb"\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!|\(\xb5/\xfd",
    Kind.ONNX: rb"\x08[\1-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",  # a version, then any field
    Kind.CUT_OFF: rb"\Z",
    Kind.TEXT: rb"[^\0-\x08\x0e-\x1f]*\Z",
}
ZIP_MEMBERS = {
    Kind.TORCHSCRIPT: r"[^/]+/constants\.pkl",
    Kind.PROGRAM: r"[^/]+/archive_format|(.*/)?serialized_exported_program\.json",
    Kind.PYTORCH: r"[^/]+/data\.pkl",
    Kind.KERAS: r"model\.weights\.h5",
    Kind.SPREADSHEET: r"xl/workbook\.xml",
    Kind.NPZ: r"[^/]+\.npy",
}


def kind_of(path: Path) -> Kind:
    with path.open("rb") as file:
        start = file.read(SNIFFED)
    if start.startswith(b"PK"):
        return _kind_of_zip(path)
    if start[257:262] == tarfile.GNU_MAGIC[:5]:
        return Kind.ARCHIVE
    found = (kind for kind, pattern in SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
    return next(found, Kind.UNKNOWN)


def _kind_of_zip(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:  # its table of contents comes last
        return Kind.CUT_OFF
    for kind, pattern in ZIP_MEMBERS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return kind
    return Kind.ARCHIVE
