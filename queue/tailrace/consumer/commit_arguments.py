"""Spells a batch of commits as the arguments of commit.lua."""

from collections.abc import Iterator, Sequence

from tailrace.consumer.claims import Claim, Commit
from tailrace.consumer.remains import blob_numbers_of, excerpt_of, payload_of
from tailrace.messages import Result, Usage
from tailrace.wire.results import encode_result

# A batch is split only where one call would hold up Redis.
REQUESTS_PER_CALL, BYTES_PER_CALL = 1024, 4 * 2**20


def commit_calls(commits: Sequence[Commit]) -> Iterator[tuple[list[Claim], list[object]]]:
    """Numbers each commit, so spell a batch once, however often it is sent."""
    claims: list[Claim] = []
    arguments: list[object] = []
    size = 0
    for commit in commits:
        claim = commit.claim
        claims.append(claim)
        if commit.action == "keep":
            arguments += (claim.ticket, claim.token, b"%d" % claim.commits, b"keep")
        else:
            claim.commits += 1
            fields = encode_result(commit.result, as_json=claim.wants_json) if commit.result else {}
            arguments += (claim.ticket, claim.token, b"%d" % claim.commits, commit.action.encode())
            arguments += (commit.progress or b"", b"%d" % commit.tokens, b"%d" % (2 * len(fields)))
            for name, value in fields.items():
                arguments += (name, value)
                size += len(value)
            if commit.action == "finish":
                assert commit.result is not None
                arguments += _finish_arguments(claim, commit.result) + _usage_arguments(claim, commit.result)
        if len(claims) >= REQUESTS_PER_CALL or size >= BYTES_PER_CALL:
            yield claims, arguments
            claims, arguments, size = [], [], 0
    if claims:
        yield claims, arguments


def _finish_arguments(claim: Claim, last: Result) -> tuple[object, ...]:
    blobs = blob_numbers_of(claim.fields)
    if last.error is None:
        return "finished", claim.digest, blobs, b"", b"", b""
    is_dead = last.error.code == "failed"
    remains = (excerpt_of(claim.fields), payload_of(claim.fields)) if is_dead else (b"", b"")
    return last.error.code, claim.digest, blobs, last.error.message or last.error.code, *remains


def _usage_arguments(claim: Claim, last: Result) -> tuple[object, ...]:
    usage = last.usage or Usage()
    counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
    return *counts, claim.tenant, last.model or "", last.revision or "", claim.adapter
