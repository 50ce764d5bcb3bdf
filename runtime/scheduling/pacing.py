"""Sizes prefill chunks by measured time, so that a long prompt does not freeze the streams."""

MIN_CHUNK_TOKENS = 32
MIN_STALL_SECONDS = 0.1  # a pause that a reader does not notice
STALL_DECODES = 4  # where decoding is slower than that, a chunk may take this many decode steps
SMOOTHING = 0.3


class Pacer:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._decode_seconds = 0.0
        self.seconds_per_token = 0.0  # of prefill

    def prefill_budget(self, decodes: int) -> int:
        """How many prompt tokens may share a step with this many decoding rows."""
        room = self._max_tokens - decodes
        if not decodes or not self.seconds_per_token:
            return room
        stall = max(MIN_STALL_SECONDS, STALL_DECODES * self._decode_seconds)
        return min(room, max(MIN_CHUNK_TOKENS, int(stall / self.seconds_per_token)))

    def record(self, prefill_tokens: int, decode_tokens: int, seconds: float) -> None:
        """`decode_tokens` is what each decoding row advanced by."""
        if not prefill_tokens:
            self._decode_seconds = _blend(self._decode_seconds, seconds / decode_tokens)
        elif prefill_tokens >= MIN_CHUNK_TOKENS // 2:
            # A step reads the weights once, whatever else it does.
            extra = max(seconds - self._decode_seconds, seconds / 2)
            self.seconds_per_token = _blend(self.seconds_per_token, extra / prefill_tokens)


def _blend(average: float, sample: float) -> float:
    return average + SMOOTHING * (sample - average) if average else sample
