"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
import math
import zlib
from collections.abc import Iterator
from statistics import fmean
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tailrace.api.call import Call, Json, Response, ResponseWriter, SingleResultWriter, StreamWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Fields
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Request, Result, Sampling, Segment, Transcript, Transcription, Usage
from tailrace.wire.pydantic_support import JSON_LOWEST_LOGPROB

_Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
_TEXT_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_FRAMES_PER_SECOND = 100  # the unit of a segment's `seek`


class TranscriptionCall(Call):
    takes_form = True
    _task = "transcribe"

    def __init__(self, fields: Fields) -> None:
        if not isinstance(file := fields.require("file", Any), bytes):
            raise FieldError("file", "must be an uploaded file, as curl's `-F file=@talk.wav` sends it")
        if not file:
            raise FieldError("file", "is empty")
        super().__init__(fields)
        self._format = fields.take("response_format", _Format, "json")
        has_timestamps = self._format not in ("json", "text")
        self.is_streamed = fields.take("stream", bool, False)
        if self.is_streamed and has_timestamps:
            raise FieldError("stream", "goes only with the response_format json or text", "unsupported")
        if granularities := fields.take("timestamp_granularities", list[str] | str):
            if granularities not in ("segment", ["segment"]):
                raise FieldError("timestamp_granularities", "may only be segment", "unsupported")
            if not has_timestamps:
                raise FieldError("timestamp_granularities", "needs the response_format verbose_json")
        fields.take("chunking_strategy", Literal["auto"])
        self._temperature = fields.take("temperature", Annotated[float, Meta(ge=0, le=2)], 0.0)
        request = Request(
            task="generate",
            audio=file,
            prompt=fields.take("prompt", str),
            transcription=Transcription(
                language=fields.take("language", str),
                translate=self._task == "translate" or None,
                timestamps=has_timestamps or None,
            ),
            sampling=Sampling(
                temperature=self._temperature,
                seed=fields.take("seed", Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]),
                logprobs=0 if self._format == "verbose_json" else None,
            ),
            output=None if self.is_streamed else "final",
        )
        self.main_requests = [request]

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        return SingleResultWriter(self._render)

    def stream_writer(self, call_id: str, created: int) -> StreamWriter:
        return _TranscriptWriter()

    def _render(self, result: Result) -> Response:
        transcript, text = result.transcript or Transcript(), result.text.strip()
        headers = {"x-transcript-truncated": "true"} if _truncation(result) else {}
        if media_type := _TEXT_MEDIA_TYPES.get(self._format):
            is_plain, is_vtt = self._format == "text", self._format == "vtt"
            text = f"{text}\n" if is_plain else subtitles(transcript.segments, is_vtt=is_vtt)
            return Response([text.encode()], {"content-type": f"{media_type}; charset=utf-8", **headers})
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        body = {"text": text, "usage": usage, **_truncation(result)}
        if self._format == "verbose_json":
            body |= {"task": self._task, "language": transcript.language, "duration": transcript.duration}
            body["segments"] = list(self._segments(result, transcript))
        return Response([msgspec.json.encode(body)], headers)

    def _segments(self, result: Result, transcript: Transcript) -> Iterator[Json]:
        output = result.outputs[0]
        logprobs = output.logprobs or Logprobs()
        chosen = [max(logprobs.logprobs[start], JSON_LOWEST_LOGPROB) for start in logprobs.start_indices]
        tokens = slice(0, 0)
        for index, segment in enumerate(transcript.segments):
            tokens, text = slice(tokens.stop, tokens.stop + segment.token_count), segment.text.encode()
            yield {
                "id": index,
                "seek": round(segment.start * _FRAMES_PER_SECOND),
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": output.token_ids[tokens],
                "temperature": self._temperature,
                "avg_logprob": fmean(chosen[tokens] or [0]),
                "compression_ratio": len(text) / len(zlib.compress(text)),
                "no_speech_prob": None,  # This is not measured, and 0 would pass for certain speech.
                **({"truncated": True} if segment.truncated else {}),
            }


class TranslationCall(TranscriptionCall):
    _task = "translate"


class _TranscriptWriter(StreamWriter):
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._last = Result()

    def add(self, request_index: int, delta: Result) -> list[Json]:
        self._last = delta
        if not (text := delta.text if self._texts else delta.text.lstrip()):
            return []
        self._texts.append(text)
        return [{"type": "transcript.text.delta", "delta": text}]

    def finish(self) -> list[Json]:
        counts = self._last.usage or Usage()
        usage = {
            "type": "tokens",
            "input_tokens": counts.prompt_tokens,
            "output_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        text = "".join(self._texts)
        return [{"type": "transcript.text.done", "text": text, "usage": usage, **_truncation(self._last)}]


def _truncation(result: Result) -> Json:
    segments = result.transcript.segments if result.transcript else []
    return {"truncated": True} if any(segment.truncated for segment in segments) else {}


def subtitles(segments: list[Segment], *, is_vtt: bool) -> str:
    """An SRT or WebVTT file. A blank line ends a cue and an arrow begins one, so its text has neither."""
    cues = ["WEBVTT"] if is_vtt else []
    for segment in segments:
        if text := " ".join(segment.text.split()):
            times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
            if is_vtt:
                cues.append(f"{times}\n{html.escape(text, quote=False)}")
            else:
                cues.append(f"{len(cues) + 1}\n{times.replace('.', ',')}\n{text.replace('-->', '→')}")
    return "".join(f"{cue}\n\n" for cue in cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
