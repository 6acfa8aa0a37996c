"""Loading the core, doing without it, and its declarations of other libraries' structures."""

import re
import signal
import subprocess
from ctypes import c_int32, c_void_p
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dali_lifecycle as dl
from dali_lifecycle.cli.main import app
from dali_lifecycle.video.decoding import native, pixels

from .. import clips
from ..support import ROOT, plain, script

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
        ("another layout", "Result has 128 bytes, and Python's has 120.*Install g\\+\\+"),
    ],
)
def test_a_core_that_cannot_be_used_names_the_fix(fault, cause, tmp_path, monkeypatch):
    if fault == "outdated":
        monkeypatch.setattr(native, "source_checksum", lambda: 0)
    elif fault == "another layout":
        monkeypatch.setitem(native._SIZES, "Result", 120)
    else:
        monkeypatch.setenv(
            native.VARIABLE, str(tmp_path / "a.so") if fault == "missing" else __file__
        )
    monkeypatch.setattr(native, "_core_or_cause", native._core_or_cause.__wrapped__)
    with pytest.raises(native.CoreMissing, match=cause):
        native.load()


@pytest.mark.slow
def test_a_load_that_fails_is_tried_once(videos, tmp_path):
    code = """
        import sys
        import dali_lifecycle as dl

        tries = []
        sys.addaudithook(lambda event, what: event == "ctypes.dlopen" and tries.append(what[0]))
        source = dl.VideoSource(sys.argv[2:], frames=2, batch_size=1)
        with dl.PipelineManager("cpu") as manager:
            batches = list(manager.add("data", source))
        print(len(batches), tries.count(sys.argv[1]))
    """
    (broken := tmp_path / "broken.so").write_text("no library")
    assert script(code, broken, *videos[:4], **{native.VARIABLE: str(broken)}).stdout == "4 1\n"


def test_an_unknown_ffmpeg_leaves_the_card_and_the_pixel_step_at_work(
    videos, tmp_path, nvdec, unknown_ffmpeg, left_to_python, monkeypatch, caplog
):
    for_the_cpu = clips.write(tmp_path / "a.avi", 30, codec="mpeg4")
    settings = {"frames": 4, "batch_size": 2, "resize": (48, 64), "decoders": 1, "cpu_threads": 2}
    right = plain(clips.samples([*videos[:8], for_the_cpu], **settings))
    unknown_ffmpeg()
    monkeypatch.delattr(pixels, "finish_frame")  # The slow one, in NumPy.
    assert plain(clips.samples([*videos[:8], for_the_cpu], **settings)) == right
    assert left_to_python == [for_the_cpu]
    assert caplog.text.count("libavcodec 70. Use a PyAV that it knows") == 1

    nvdec.hooks["cuvidParseVideoData"] = lambda call: 999
    assert plain(clips.samples([*videos[:8], for_the_cpu], **settings)) == right


def test_the_doctor_names_an_unknown_ffmpeg(unknown_ffmpeg):
    unknown_ffmpeg()
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0 and "ok    trial decode" in result.stdout
    assert re.search(r"note  core .*libavcodec 70.*pip install 'av", result.stdout)


def test_pip_installs_no_pyav_that_the_core_does_not_know():
    (bounds,) = re.findall(r"^    (av>=.*,<.*)$", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    assert f"'{bounds}'" in native.PYAV_FIX


def test_no_exception_leaves_the_core():
    core, pool, closed = native.load().library, c_void_p(), c_void_p()
    core.pool_create(native.PoolSettings(native.lookup(lambda name: None), None, None, 1, 1), pool)
    with pytest.raises(dl.PipelineError, match="range"):
        core.pool_release_decoder(pool, 7, c_void_p())
    core.pool_close(pool, 1, stuck := c_int32(-1))
    assert stuck.value == 0
    core.pool_free(pool)
    for call, *arguments in [
        (core.pool_wake,),
        (core.pool_stop,),
        (core.pool_totals, native.Totals()),
        (core.pool_wait, 0, 0, native.Result(), 1, c_int32()),
        (core.pool_close, 0, stuck),
    ]:
        with pytest.raises(dl.PipelineError, match="the pool is closed"):
            call(closed, *arguments)


@pytest.mark.slow
def test_faulthandler_speaks_when_a_decoding_thread_crashes(videos):
    code = """
        import faulthandler, resource, sys
        import dali_lifecycle as dl
        from dali_lifecycle.video.decoding import native

        def find(name, address):
            real(name, address)
            if name == b"avcodec_send_packet":
                address[0] = 8

        real = native.lookup(None)
        native.lookup = lambda driver: native.Lookup(find)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        source = dl.VideoSource(sys.argv[1:], frames=2, batch_size=1, cpu_threads=1)
        dl.PipelineManager("cpu").add("data", source).run()
    """
    result = script(code, videos[0], status=-signal.SIGSEGV)
    assert "Fatal Python error: Segmentation fault" in result.stderr


def test_the_doctor_gives_the_fix_and_the_manager_still_works(without_core):
    without_core()
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0 and "ok    trial decode" in result.stdout
    assert "note  core" in result.stdout and "DALI_LIFECYCLE_CORE is off" in result.stdout
