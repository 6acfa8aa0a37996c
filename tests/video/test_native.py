"""Loading the core, doing without it, and its declarations of other libraries' structures."""

import subprocess
from ctypes import CFUNCTYPE, c_uint, c_void_p, cast
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dali_lifecycle.cli.main import app
from dali_lifecycle.video.decoding import native

HEADERS = Path("/usr/include/ffnvcodec")
DECLARED = {
    "Sequence CUVIDEOFORMAT": """extra_luma_bits=bit_depth_luma_minus8
        extra_chroma_bits=bit_depth_chroma_minus8 least_surfaces=min_num_decode_surfaces coded_width
        coded_height left=display_area.left top=display_area.top right=display_area.right
        bottom=display_area.bottom chroma_format""",
    "CodedPicture CUVIDPICPARAMS": "surface=CurrPicIdx is_field=field_pic_flag",
    "ShownPicture CUVIDPARSERDISPINFO": "surface=picture_index",
    "Packet CUVIDSOURCEDATAPACKET": "flags size=payload_size data=payload",
    "ParserSettings CUVIDPARSERPARAMS": """codec=CodecType surfaces=ulMaxNumDecodeSurfaces
        user=pUserData on_sequence=pfnSequenceCallback on_picture=pfnDecodePicture
        on_display=pfnDisplayPicture""",
    "DecoderSettings CUVIDDECODECREATEINFO": """width=ulWidth height=ulHeight
        surfaces=ulNumDecodeSurfaces codec=CodecType chroma_format=ChromaFormat
        flags=ulCreationFlags extra_bits=bitDepthMinus8 max_width=ulMaxWidth max_height=ulMaxHeight
        output_format=OutputFormat target_width=ulTargetWidth target_height=ulTargetHeight
        output_surfaces=ulNumOutputSurfaces""",
    "NewSize CUVIDRECONFIGUREDECODERINFO": """width=ulWidth height=ulHeight
        target_width=ulTargetWidth target_height=ulTargetHeight surfaces=ulNumDecodeSurfaces""",
    "MapSettings CUVIDPROCPARAMS": "progressive=progressive_frame stream=output_stream",
    "DecodeStatus CUVIDGETDECODESTATUS": "status=decodeStatus",
}
READ_IN_PART = ("Sequence", "CodedPicture", "ShownPicture")


@pytest.mark.skipif(not HEADERS.exists(), reason="needs Debian's libffmpeg-nvenc-dev")
def test_nvdecs_structures_lie_as_in_nvidias_headers():
    lines = ["#include <cstddef>", '#include "cuvid.h"', "using namespace core::cuvid;"]
    lines += [f'#include "{HEADERS}/dynlink_{name}.h"' for name in ("cuda", "nvcuvid")]
    for names, fields in DECLARED.items():
        ours, theirs = names.split()
        if ours not in READ_IN_PART:
            lines.append(f"static_assert(sizeof({ours}) == sizeof({theirs}));")
        for field in fields.split():
            own, other = field.split("=")[0], field.split("=")[-1]
            lines.append(f"static_assert(offsetof({ours}, {own}) == offsetof({theirs}, {other}));")
            lines.append(
                f"static_assert(sizeof({ours}{{}}.{own}) == sizeof({theirs}{{}}.{other}));"
            )
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{native.SOURCES}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "not built. Install g\\+\\+"),
        ("no library", "cannot be loaded.*Install g\\+\\+"),
        ("outdated", "other sources"),
        ("another FFmpeg", "does not know libavcodec 70.*pip install 'av"),
    ],
)
def test_a_core_that_cannot_be_used_names_the_fix(fault, cause, tmp_path, monkeypatch):
    if fault == "outdated":
        monkeypatch.setattr(native, "source_checksum", lambda: 0)
    elif fault == "another FFmpeg":
        real, later = native.lookup(None), CFUNCTYPE(c_uint)(lambda: 70 << 16)

        def find(name, address):
            real(name, address)
            if name == b"avcodec_version":
                address[0] = cast(later, c_void_p)

        monkeypatch.setattr(native, "lookup", lambda driver: native.Lookup(find))
    else:
        monkeypatch.setenv(
            native.VARIABLE, str(tmp_path / "a.so") if fault == "missing" else __file__
        )
    with pytest.raises(native.CoreMissing, match=cause):
        native.load.__wrapped__()


def test_the_doctor_gives_the_fix_and_the_manager_still_works(without_core):
    without_core()
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0 and "ok    trial decode" in result.stdout
    assert "note  core" in result.stdout and "DALI_LIFECYCLE_CORE is off" in result.stdout
