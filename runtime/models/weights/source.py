"""The interface between a file format and the loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from warmstate.kernels.params import Matrix
from warmstate.runtime.models.spec import Shard

Progress = Callable[[float], object]  # takes the share that has been read


class WeightSource(ABC):
    """Gives each tensor once, by the name that it has in transformers' text-only model.

    A tensor that is missing, or has another shape than the one asked for, is a `StartupError`.
    """

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def has_prefix(self, prefix: str) -> bool:
        """Whether any unread tensor's name starts with `prefix`."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def matrix(self, name: str, *shape: int) -> Matrix:
        """Gives a matrix in its stored format."""

    @abstractmethod
    def discard(self, prefix: str) -> list[str]:
        """Gives up the unread tensors whose names start with `prefix`, and returns those names."""

    @abstractmethod
    def finish(self) -> None:
        """Raises if a tensor that matters has not been read."""

    def matrix_rows(self, name: str, *shape: int, shard: Shard) -> Matrix:
        """Gives one shard's slice of a matrix's outputs."""
        whole, rows = self.matrix(name, *shape), shard.slice(shape[-2])
        scales = None if whole.scales is None else whole.scales[..., rows, :]
        return Matrix(whole.values[..., rows, :], scales)
