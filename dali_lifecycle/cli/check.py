"""`dali-lifecycle check`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from ..video.engine.files import find_damage
from ..video.index.catalog import Catalog, Skipped, describe_skipped, read_collection
from ..video.index.index import Index
from ..video.index.scanners import usable_cores
from ..video.index.video import Video
from ..video.manifest.labels import NO_LABEL
from ..video.manifest.messages import printable

VALUES_SHOWN = 6


def run(videos: str, decode: bool, listing: dict[str, Any]) -> bool:
    index = Index(listing.pop("storage_options"), listing.pop("index"))
    manifest, options = read_collection(videos, index.storage, **listing)
    catalog = Catalog(manifest, options, index)
    rows, schema, skipped = manifest.rows, catalog.schema, catalog.skipped
    readable = list(map(catalog.video, catalog.readable))
    if decode:
        skipped = sorted(skipped + _damaged(readable), key=lambda entry: entry.row)
    bad = {entry.row for entry in skipped}
    good = [video for video in readable if video.row not in bad]

    print(f"{len(good)} of {len(rows)} videos can be read.")
    if good:
        infos = [video.info for video in good]
        lengths = [len(video.segment) for video in good]
        minutes = sum(n / info.rate for n, info in zip(lengths, infos, strict=True)) / 60
        each = f"{min(lengths)} to {max(lengths)} each"
        print(f"  frames     {sum(lengths)} ({minutes:.1f} min), {each}")
        _tally("classes", (schema.classes[label] for video in good for label in _labels(video)))
        if schema.column_types:
            kinds = (f"{key} ({kind.__name__})" for key, kind in schema.column_types.items())
            print(f"  carried    {printable(', '.join(kinds))}")
        _tally("codecs", (info.codec for info in infos))
        _tally("sizes", ("{1}x{0}".format(*info.upright_size) for info in infos))
        _tally("rates", ("variable" if i.variable_rate else f"{i.rate:.4g} fps" for i in infos))
        _tally("rotated", ("yes" for info in infos if info.orientation))
        _tally("CPU only", filter(None, (info.cpu_reason for info in infos)))
    if skipped:
        print(f"{len(skipped)} cannot:")
    for entry in skipped:
        print(f"  {describe_skipped(rows, entry)}")
    if len(good) < len(readable) and (advice := index.advice_on_damage()):
        print(advice)
    return not skipped


def _labels(video: Video) -> tuple[int, ...]:
    if isinstance(video.label, tuple):
        return video.label
    return () if video.label == NO_LABEL else (video.label,)


def _tally(title: str, values: Iterable[str]) -> None:
    counts = Counter(values)
    shown = [f"{value} ({count})" for value, count in counts.most_common(VALUES_SHOWN)]
    if len(counts) > VALUES_SHOWN:
        shown.append(f"and {len(counts) - VALUES_SHOWN} more")
    if shown:
        print(f"  {title:<11}{printable(', '.join(shown))}")


def _damaged(videos: Sequence[Video]) -> list[Skipped]:
    pool = ThreadPoolExecutor(usable_cores())
    try:
        faults = tqdm(
            pool.map(find_damage, videos), "Decoding", len(videos), unit="file", disable=None
        )
        return [
            Skipped(v.path, fault, v.row) for v, fault in zip(videos, faults, strict=True) if fault
        ]
    finally:
        pool.shutdown(cancel_futures=True)
