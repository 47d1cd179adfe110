"""Our encoders, against pydicom's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydicom import Dataset
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.pixels import get_decoder
from pydicom.uid import RLELossless

from dicom_node.imaging.headers import dataset
from dicom_node.results.encoding import encode
from dicom_node.results.seg import run_lengths

WORDS = st.text("abc XYZ09", max_size=15)
LEAVES = {
    "CodeValue": WORDS,
    "TextValue": WORDS,
    "UID": st.sampled_from(["1.2.3", "1.2.34"]),
    "ImageType": st.lists(st.sampled_from(["DERIVED", "PRIMARY"]), min_size=2),
    "Rows": st.integers(0, 65535),
    "SeriesNumber": st.integers(0, 10**6),
    "DimensionIndexValues": st.lists(st.integers(0, 2**32 - 1), min_size=2),
    "DimensionIndexPointer": st.just("FrameLabel"),
    "GraphicData": st.lists(st.floats(0, 4096), min_size=2),
}
TREES = st.recursive(
    st.fixed_dictionaries({}, optional=LEAVES),
    lambda items: st.fixed_dictionaries({"ContentSequence": st.lists(items, max_size=3)}, optional=LEAVES),
    max_leaves=5,
)


def built(tree, builder):
    return builder(
        **{
            key: [built(item, builder) for item in each] if "Sequence" in key else each
            for key, each in tree.items()
        }
    )


@given(TREES)
def test_attributes_are_encoded_as_pydicom_encodes_them(tree):
    expected = DicomBytesIO()
    expected.is_little_endian, expected.is_implicit_VR = True, False
    write_dataset(expected, built(tree, dataset))
    assert built(tree, encode) == expected.getvalue()


def test_our_own_text_is_ascii():
    assert encode(TextValue="café 王") == encode(TextValue="cafe ?")


@pytest.mark.filterwarnings("ignore:The number of bytes of compressed")
@given(arrays(bool, st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 127, 128, 129, 257, 600]))))
def test_a_mask_survives_run_length_encoding(mask):
    image = Dataset()
    image.Rows, image.Columns = mask.shape
    image.update({"SamplesPerPixel": 1, "BitsAllocated": 8, "BitsStored": 8, "PixelRepresentation": 0})
    image.PhotometricInterpretation, image.PixelData = "MONOCHROME2", encapsulate([run_lengths(mask)])
    assert np.array_equal(get_decoder(RLELossless).as_array(image)[0], 255 * mask)
