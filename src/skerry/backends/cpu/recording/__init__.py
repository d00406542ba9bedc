"""The operations for the CPU. Each computes nothing, and records the kernel calls that will."""

from skerry.backends.cpu.recording.attention import AttentionRecorder
from skerry.backends.cpu.recording.experts import ExpertRecorder
from skerry.backends.cpu.recording.recurrent import RecurrentRecorder
from skerry.backends.cpu.recording.rows import RowRecorder
from skerry.backends.cpu.recording.streams import StreamRecorder


class Recorder(RowRecorder, ExpertRecorder, AttentionRecorder, RecurrentRecorder, StreamRecorder):
    pass
