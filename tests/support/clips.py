"""Video objects, as recorders write them."""

from io import BytesIO

import av
from pydicom import uid
from pydicom.encaps import encapsulate

CODECS = {
    "mpeg2video": (uid.MPEG2MPHL, {"qmin": "2", "qmax": "2", "bf": "2", "b": "8M"}),
    "libx264": (uid.MPEG4HP41, {"crf": "16", "preset": "veryfast"}),
    "libx265": (uid.HEVCMP51, {"crf": "14", "preset": "ultrafast", "x265-params": "log-level=none"}),
}


def encode(
    frames, codec="libx264", container="mp4", pixel_format="yuv420p", bt709=False, rotation=0, mirrored=False
):
    content = BytesIO()
    with av.open(content, "w", container) as output:
        stream = output.add_stream(codec, rate=25, options=CODECS[codec][1] | {"g": "20"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if bt709:
            stream.codec_context.colorspace = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            output.mux(stream.encode(frame.reformat(format=pixel_format, dst_colorspace=1 if bt709 else 5)))
        output.mux(stream.encode())
    return content.getvalue()


def as_clip(image, frames, codec="libx264", content=None, **options):
    """Replace an image's pixels with a clip at 25 frames a second."""
    image.SOPClassUID, image.file_meta.TransferSyntaxUID = uid.VideoEndoscopicImageStorage, CODECS[codec][0]
    image.Rows, image.Columns = frames[0].shape[:2]
    image.NumberOfFrames, image.FrameTime, image.FrameIncrementPointer = len(frames), 40, "FrameTime"
    image.PhotometricInterpretation = "YBR_PARTIAL_420"
    image.PixelData = encapsulate([content or encode(frames, codec, **options)], has_bot=False)
    return image
