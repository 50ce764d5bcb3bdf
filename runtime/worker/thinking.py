"""Follows a reply into and out of its think block, and closes the block when its budget is spent."""

from warmstate.runtime.request import ThinkBlock


class ThinkingState:
    def __init__(self, block: ThinkBlock) -> None:
        self.block = block
        self.is_open = block.open_token is None
        self.may_open = not self.is_open  # only as the reply's first token
        self._num_tokens = 0

    def advance(self, token: int) -> bool:
        """Returns whether the token belongs to the block, as both of its tags do."""
        if self.may_open:
            self.may_open = False
            self.is_open = token == self.block.open_token
            return self.is_open
        if not self.is_open:
            return False
        self._num_tokens += 1
        self.is_open = token != self.block.closing[-1]
        return True

    @property
    def forced_token(self) -> int | None:
        """The next token of the block's closing, which is timed so that the tag comes just after the budget."""
        if not self.is_open or self.block.budget is None:
            return None
        tokens_left = self.block.budget - self._num_tokens
        return self.block.closing[-1 - tokens_left] if tokens_left < len(self.block.closing) else None
