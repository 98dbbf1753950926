"""Where a loader is in its run. Batches count once the training loop has taken them."""

from dataclasses import dataclass

from dali_mix.loading.order import Step

_PAST_THE_END = 2**62


@dataclass
class Progress:
    epoch: int = 0
    position: int = 0
    finished: bool = False
    """The epoch's last batch has been taken."""
    started: bool = False
    """An iterator has begun this epoch, so the next one begins another."""
    follows_saved: bool = False
    """The epoch before this one was saved at its very end."""

    @classmethod
    def restored(cls, epoch: int, position: int, finished: bool) -> "Progress":
        if finished or position >= _PAST_THE_END:
            return cls(epoch + 1, follows_saved=True)
        return cls(epoch, position)

    def at_epoch(self, epoch: int) -> "Progress":
        """A resumed loop names the saved epoch, and must get only what is left of it."""
        if epoch == self.epoch and not self.started:
            return self
        if self.follows_saved and epoch == self.epoch - 1:
            return Progress(epoch, _PAST_THE_END)
        return Progress(epoch)

    def begun(self) -> "Progress":
        if self.started:
            return Progress(self.epoch + 1, started=True)
        return Progress(self.epoch, self.position, started=True)

    def took(self, step: Step) -> None:
        self.position, self.finished = step.next_position, step.last

    def end(self) -> None:
        self.epoch, self.position, self.finished, self.started = self.epoch + 1, 0, False, False
