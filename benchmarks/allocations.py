"""The most tensor bytes that are held during each step, from a framework's own profiler.

Both count the bytes that were asked for. TensorFlow's `get_memory_info` counts whole chunks of its
BFC allocator, which can be twice as large, depending on what was freed before.
"""

import pathlib
import tempfile
from collections.abc import Callable, Iterable

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from benchmarks.timing import Step

_STEP = "benchmarked step"
# A time, and the change in bytes held, or None where a step starts.
Event = tuple[int, int | None]


def tensorflow_peaks(make: Callable[[], Step], steps: int) -> list[int]:
    """Counts all that `make` and its step allocate. Needs TF_CPU_ALLOCATOR_USE_BFC=true."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            step = make()
            for _ in range(steps):
                with tf.profiler.experimental.Trace(_STEP):
                    step()
        [path] = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = xplane_pb2.XSpace.FromString(path.read_bytes()).planes
    [plane] = (x for x in planes if x.name == "/host:CPU")
    signs = {"MemoryAllocation": 1, "MemoryDeallocation": -1}
    names = {key: x.name for key, x in plane.event_metadata.items()}
    keys = [key for key, x in plane.stat_metadata.items() if x.name == "requested_bytes"]
    if not keys:
        raise RuntimeError("TensorFlow's profiler saw no allocation.")
    events: list[Event] = []
    for line in plane.lines:
        for event in line.events:
            name, time = names[event.metadata_id], 1000 * line.timestamp_ns + event.offset_ps
            if name == _STEP:
                events.append((time, None))
            elif name in signs:
                [size] = (x for x in event.stats if x.metadata_id in keys)
                events.append((time, signs[name] * getattr(size, size.WhichOneof("value"))))
    return _peaks(events)


def torch_peaks(make: Callable[[], Step], steps: int) -> list[int]:
    """Counts all that `make` and its step allocate."""
    from torch.autograd import profiler

    with profiler.profile(profile_memory=True) as profile:
        step = make()
        for _ in range(steps):
            with profiler.record_function(_STEP):
                step()
    return _peaks(
        (x.start_ns(), None if x.name() == _STEP else x.nbytes())
        for x in profile.kineto_results.events()
        if x.name() in (_STEP, "[memory]")
    )


def _peaks(events: Iterable[Event]) -> list[int]:
    held, peaks = 0, []
    for _, change in sorted(events, key=lambda event: event[0]):
        if change is None:
            peaks.append(held)
        else:
            held += change
            if peaks:
                peaks[-1] = max(peaks[-1], held)
    return peaks
