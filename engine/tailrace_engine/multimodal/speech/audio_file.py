"""Decodes an audio file with PyAV, which bundles FFmpeg."""

import io
from collections.abc import Iterator
from itertools import chain, groupby
from typing import cast

import av
import numpy as np
from av.audio import AudioFrame, AudioStream
from av.container import InputContainer

from tailrace_engine.multimodal.speech.audio_limits import (
    BLOCK_FRAMES,
    FILE_KINDS,
    MAX_CHANNELS,
    bad_audio,
    check_length,
)

# Playlists and scripts are left out, because they name other files. No video or cover art is ever decoded.
_CONTAINERS = ("wav", "w64", "aiff", "caf", "flac", "mp3", "aac", "mov", "matroska", "ogg", "mpeg", "amr")
_CODECS = ("flac", "alac", "mp3float", "mp2", "aac", "ac3", "eac3", "opus", "vorbis", "amrnb", "amrwb")
_WAV_CODECS = sorted(name for name in av.codecs_available if name.startswith(("pcm_", "adpcm_", "gsm")))
_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS),
    "codec_whitelist": ",".join([*_CODECS, *_WAV_CODECS]),
    "protocol_whitelist": "none",
}
_UNKNOWN_BYTES = 0x7FFF0000  # A WAV file that was written to a pipe claims at least this many, or none.
_BARE_STREAMS = ("mp3", "aac")  # With no container, their tags and cut ends reach the decoder as bad packets.
_MAX_BAD_PACKETS = 16
_LONGEST_PACKET_SECONDS = 20  # A longer duration is a gap in a recording, or a negative one that wrapped.
_PADDING_SECONDS = 1  # Packets also hold an encoder's padding, which decoding drops.


def decode_file(data: bytes, max_seconds: int) -> Iterator[tuple[int, np.ndarray]]:
    """The first audio stream as blocks of float32 `[frames, channels]`, each with its sample rate."""
    try:
        with _open(data) as container:
            _check_packets(container, data, max_seconds)
        with _open(data) as container:
            stream, frames = _audio_stream(container), 0
            for rate, block in _blocks(_frames(container, stream, data)):
                frames += len(block)
                yield rate, block
            if container.format.name == "flac" and frames < (stream.duration or 0):
                raise bad_audio(f"is cut short: it has {frames} samples, and should have {stream.duration}")
    except av.FFmpegError as error:
        raise bad_audio(f"is corrupt, or is not {FILE_KINDS} ({error.strerror})") from None


def _open(data: bytes) -> InputContainer:
    return av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")


def _audio_stream(container: InputContainer) -> AudioStream:
    if not container.streams.audio:
        raise bad_audio("is a file with no sound in it")
    stream = container.streams.audio[0]
    if stream.codec_context is None or stream.codec_context.name not in (*_CODECS, *_WAV_CODECS):
        raise bad_audio("has a codec that is not supported; convert it to WAV or FLAC")
    return stream


def _check_packets(container: InputContainer, data: bytes, max_seconds: int) -> None:
    """Measures the audio without decoding it, since a header's length may be absent or a guess."""
    stream, seconds, size = _audio_stream(container), 0.0, 0
    tick = float(stream.time_base or 0)
    if container.format.name in ("wav", "flac"):
        check_length((stream.duration or 0) * tick, max_seconds, slack=_PADDING_SECONDS)
    for packet in container.demux(stream):
        if container.format.name == "wav" and not size and packet.pos:
            _check_wav_size(data, packet.pos)
        duration, size = (packet.duration or 0) * tick, size + max(1, packet.size)
        seconds += duration if duration < _LONGEST_PACKET_SECONDS else 0
        check_length(seconds, max_seconds, "at least ", slack=_PADDING_SECONDS)
        if size > 2 * len(data):
            raise bad_audio("is corrupt: its index names more sound than the file holds")


def _check_wav_size(data: bytes, start: int) -> None:
    """FFmpeg reads a WAV file that was cut short without complaint. The size precedes the samples."""
    stated = int.from_bytes(data[start - 4 : start], "big" if data.startswith(b"RIFX") else "little")
    if len(data) - start < stated < _UNKNOWN_BYTES:
        raise bad_audio(f"is cut short: it has {len(data) - start} bytes of sound, and should have {stated}")


def _frames(container: InputContainer, stream: AudioStream, data: bytes) -> Iterator[AudioFrame]:
    decoder, bad_packets = stream.codec_context, 0
    if data.startswith(b"RIFX") and decoder.name.endswith("le"):  # FFmpeg takes it for little-endian.
        name = decoder.name.removesuffix("le") + "be"
        decoder = cast(av.AudioCodecContext, av.CodecContext.create(name, "r"))
        decoder.sample_rate, decoder.layout = stream.sample_rate, stream.layout
    for packet in container.demux(stream):
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            bad_packets += 1
            if container.format.name not in _BARE_STREAMS or bad_packets > _MAX_BAD_PACKETS:
                raise
        else:
            yield from frames


def _blocks(frames: Iterator[AudioFrame]) -> Iterator[tuple[int, np.ndarray]]:
    """The rate and the channels can change within a file, as they do where two MP3 files were joined."""
    for (rate, layout, _), run in groupby(frames, lambda f: (f.sample_rate, f.layout, f.format.name)):
        if (channels := layout.nb_channels) > MAX_CHANNELS:
            raise bad_audio(f"has {channels} channels; expected at most {MAX_CHANNELS}")
        to_float = av.AudioResampler("flt", frame_size=BLOCK_FRAMES)
        for frame in chain(run, [None]):
            for block in to_float.resample(frame):
                yield rate, block.to_ndarray().reshape(-1, channels)
