"""From an encoded audio file to the spectrograms that Whisper hears."""

import io
import itertools
from collections.abc import Iterator
from operator import attrgetter

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from control_plane.errors import BadInput
from control_plane.model_contract.parameters import MAX_AUDIO_BYTES

Samples = NDArray[np.float32]
SAMPLE_RATE = 16_000
FFT_SAMPLES = 400
HOP_SAMPLES = 160
# Other formats include playlists, which would have FFmpeg open the files and URLs that they name.
_CONTAINERS = {"format_whitelist": "wav,flac,mp3,ogg,mp4,webm", "protocol_whitelist": "none"}
_MIN_RATE, _MAX_RATE = 4_000, 192_000
_MAX_CHANNELS = 8
# A cut is made in this last share of a window, in the middle of its quietest stretch of this length.
_CUT_SHARE = 0.2
_PAUSE_SAMPLES = SAMPLE_RATE // 5
_HANN = np.hanning(FFT_SAMPLES + 1)[:-1]


def decode_audio(encoded: bytes, name: str, max_s: int) -> Samples:
    """Mono, at SAMPLE_RATE."""
    if len(encoded) > MAX_AUDIO_BYTES:
        raise BadInput(f"{name} has {len(encoded)} bytes, more than the limit of {MAX_AUDIO_BYTES}: split it")
    if not encoded:
        raise BadInput(f"{name} is empty: send the bytes of an audio file")
    try:
        with av.open(
            io.BytesIO(encoded), "r", container_options=_CONTAINERS, metadata_errors="ignore"
        ) as file:
            if not file.streams.audio:
                raise BadInput(f"{name} has no sound track")
            pieces = list(_resampled(_within_limits(file.decode(audio=0), name, max_s)))
    except (av.FFmpegError, ValueError, OSError):
        raise BadInput(
            f"{name} cannot be decoded: it is damaged, or is not a WAV, FLAC, MP3, Ogg, MP4 or WebM file"
        ) from None
    if not pieces:
        raise BadInput(f"{name} holds no samples")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise BadInput(f"{name} is damaged: some of its samples are not finite numbers")
    return samples


def _within_limits(frames: Iterator[av.AudioFrame], name: str, max_s: int) -> Iterator[av.AudioFrame]:
    """Counts what is really decoded: a header can say anything, and hours of silence pack into kilobytes."""
    duration_s = 0.0
    for frame in frames:
        if not _MIN_RATE <= frame.rate <= _MAX_RATE or frame.layout.nb_channels > _MAX_CHANNELS:
            raise BadInput(
                f"{name} has {frame.layout.nb_channels} channels at {frame.rate} Hz: "
                f"use up to {_MAX_CHANNELS}, at {_MIN_RATE} to {_MAX_RATE} Hz"
            )
        duration_s += frame.samples / frame.rate
        if round(duration_s, 3) > max_s:
            raise BadInput(f"{name} is longer than the limit of {max_s} s: split it")
        yield frame


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[Samples]:
    # Files that were joined can change their rate or channels midway.
    for _, alike in itertools.groupby(frames, attrgetter("rate", "layout.name", "format.name")):
        # Without the option, channels are summed to more than their mean.
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, options={"rematrix_maxval": "1"}, threads=1)
        for frame in itertools.chain(alike, [None]):
            for resampled in resampler.resample(frame):
                yield np.array(resampled.to_ndarray()[0], np.float32)


def cut_at_pauses(samples: Samples, window_samples: int) -> list[Samples]:
    """Chunks that each fit a window, and together are the whole."""
    chunks = []
    while len(samples) > window_samples:
        start = int(window_samples * (1 - _CUT_SHARE))
        pause = min(_PAUSE_SAMPLES, (window_samples - start) // 2)
        energy = np.cumsum(np.square(samples[start:window_samples], dtype=np.float64))
        end = start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        chunks.append(samples[:end])
        samples = samples[end:]
    return [*chunks, samples]


def log_mel(chunk: Samples, window_samples: int, filters: NDArray[np.float64]) -> NDArray[np.float32]:
    """Of a chunk padded with silence. `filters` is [mel bins, frequencies]; the result [mel bins, frames]."""
    padded = np.pad(np.pad(chunk, (0, window_samples - len(chunk))), FFT_SAMPLES // 2, "reflect")
    spectrum = np.fft.rfft(sliding_window_view(padded, FFT_SAMPLES)[::HOP_SAMPLES][:-1] * _HANN)
    levels = np.log10(np.maximum(filters @ (spectrum.real**2 + spectrum.imag**2).T, 1e-10))
    # Whisper keeps 80 dB below the peak, and scales that to about -1 to 1.
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)
