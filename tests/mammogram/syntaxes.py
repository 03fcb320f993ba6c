"""Encoders for every transfer syntax: DCMTK's where it has one, and otherwise those of imagecodecs."""

import subprocess

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.encaps import encapsulate

from tests.mammogram.images import make_breast, make_image, save_dataset
from tests.peers import find_program

DCMTK_COMMANDS = {
    uid.ExplicitVRLittleEndian: ["dcmconv", "+te", "-e"],
    uid.ImplicitVRLittleEndian: ["dcmconv", "+ti"],
    uid.ExplicitVRBigEndian: ["dcmconv", "+tb"],
    uid.DeflatedExplicitVRLittleEndian: ["dcmconv", "+td"],
    uid.RLELossless: ["dcmcrle"],
    uid.JPEGLosslessSV1: ["dcmcjpeg", "+e1", "+fs", "1"],  # in fragments of 1 kB
    uid.JPEGLossless: ["dcmcjpeg", "+el", "+sv", "6"],
    uid.JPEGLSLossless: ["dcmcjpls"],
    uid.JPEGLSNearLossless: ["dcmcjpls", "+en"],
    uid.JPEGExtended12Bit: ["dcmcjpeg", "+ee", "+q", "95"],
    uid.JPEGBaseline8Bit: ["dcmcjpeg", "+eb", "+q", "95"],
}
IMAGECODECS_ENCODERS = {
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True),
    uid.JPEG2000: lambda values: imagecodecs.jpeg2k_encode(
        values, codecformat="jp2", reversible=True
    ),  # with JP2 boxes
    uid.HTJ2KLossless: lambda values: imagecodecs.htj2k_encode(values, reversible=True),
    uid.HTJ2KLosslessRPCL: lambda values: imagecodecs.htj2k_encode(values, reversible=True, tile=(128, 128)),
    uid.HTJ2K: lambda values: imagecodecs.htj2k_encode(values, reversible=True),
}


def make_encapsulated_image(syntax, stream, **attributes):
    dataset = make_image(PixelData=encapsulate([bytes(stream)]), **attributes)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def save_encoded_image(syntax, path, **attributes):
    if syntax in IMAGECODECS_ENCODERS:
        return save_dataset(
            make_encapsulated_image(
                syntax, IMAGECODECS_ENCODERS[syntax](make_breast().astype(np.uint16)), **attributes
            ),
            path,
        )
    name, *options = DCMTK_COMMANDS[syntax]
    subprocess.run([find_program(name), *options, save_dataset(make_image(**attributes), path), path], check=True)
    return path
