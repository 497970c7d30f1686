import numpy as np
import pytest
import transformers

from control_plane.engine.speech.audio import cut_at_pauses, decode_audio, log_mel
from control_plane.errors import BadInput
from control_plane.model_contract.parameters import MAX_AUDIO_BYTES
from tests.support.audio import audio_file, noise, tone

WINDOW = 30 * 16_000


@pytest.mark.parametrize(
    ("container", "rate", "layout"),
    [
        ("wav", 16_000, "mono"),
        ("wav", 8_000, "stereo"),
        ("flac", 96_000, "stereo"),
        ("mp3", 44_100, "stereo"),
        ("ogg", 48_000, "mono"),
        ("mp4", 22_050, "mono"),
        ("webm", 48_000, "stereo"),
    ],
)
def test_each_format_keeps_its_length_pitch_and_loudness(container, rate, layout):
    samples = decode_audio(audio_file(tone(1.5, 440, rate), container, rate, layout), "it", 60)
    assert len(samples) == pytest.approx(24_000, abs=1500)
    second = samples[4000:20_000]
    assert np.abs(np.fft.rfft(second)).argmax() == 440
    assert second.std() == pytest.approx(0.4 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"not audio at all" * 100, "cannot be decoded"),
        (lambda: audio_file(tone(1), "flac")[:30], "cannot be decoded"),
        (lambda: audio_file(tone(1), "aiff", codec="pcm_s16be"), "is not a WAV"),
        (lambda: audio_file(tone(1))[:-32_000], "holds no samples"),
        (lambda: audio_file(tone(1) * np.nan, codec="pcm_f32le"), "not finite"),
        (lambda: audio_file(tone(0.1), rate=10), "at 10 Hz"),
        (lambda: audio_file(np.zeros(61 * 8000, np.float32), "flac", 8000), "longer than the limit of 60 s"),
        (lambda: bytes(MAX_AUDIO_BYTES + 1), f"the limit of {MAX_AUDIO_BYTES}"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, words):
    with pytest.raises(BadInput, match=words):
        decode_audio(make(), "it", 60)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "near.wav").write_bytes(audio_file(tone(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match="cannot be decoded"):
        decode_audio(b"ffconcat version 1.0\nfile near.wav\n", "it", 60)


def test_long_audio_is_cut_in_its_pauses_and_nothing_is_lost():
    pause = np.zeros(8000, np.float32)
    samples = np.concatenate([noise(10), pause, noise(16), pause, noise(28), pause, noise(20)])
    chunks = cut_at_pauses(samples, WINDOW)
    assert len(chunks) == 3 and max(map(len, chunks)) <= WINDOW
    assert np.array_equal(np.concatenate(chunks), samples)
    assert not any(chunk[-1000:].any() for chunk in chunks[:-1])
    assert not any(chunk[:1000].any() for chunk in chunks[1:])
    assert len(cut_at_pauses(noise(30), WINDOW)) == 1


@pytest.mark.parametrize("mel_bins", [80, 128])
def test_the_spectrogram_equals_transformers(mel_bins):
    extractor = transformers.WhisperFeatureExtractor(mel_bins)
    for samples in (noise(30), tone(2), tone(0.001), np.zeros(100, np.float32)):
        (expected,) = extractor(samples, sampling_rate=16_000).input_features
        assert np.abs(log_mel(samples, WINDOW, extractor.mel_filters.T) - expected).max() < 1e-3
