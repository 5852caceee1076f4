"""The factor by which an fp16 step multiplies its losses, so that small gradients do not round to zero."""

from orchestrator.checkpoint.manifest import LossScale

_DOUBLE_SCALE_AFTER = 2000  # This many steps without an overflow double the scale, as in torch's GradScaler.
_LEAST_SCALE = 2.0**-24  # A gradient that overflows at this scale is not finite at any scale.


class LossScaler:
    """Follows the scale through one step. In any other precision the factor is 1, and nothing changes."""

    def __init__(self, before: LossScale, *, is_enabled: bool) -> None:
        self._before, self._is_enabled = before, is_enabled
        self._may_back_off = is_enabled
        self._scale = self.used = before.scale if is_enabled else 1.0

    def factor(self) -> float:
        """Returns the factor for the next backward pass, and notes it as `used`."""
        self.used = self._scale
        return self._scale

    def back_off(self) -> bool:
        """Halves the scale after an overflow. Returns False if no smaller scale could help."""
        if not self._may_back_off or self._scale <= _LEAST_SCALE:
            return False
        self._scale /= 2
        return True

    def undo(self) -> None:
        """Goes back to the step's first scale and stays there, once the scale is known not to be to blame."""
        self._may_back_off = False
        self._scale = self._before.scale if self._is_enabled else 1.0

    def after_step(self) -> LossScale:
        before = self._before
        if not self._is_enabled:
            return before
        if self._scale != before.scale:
            return LossScale(scale=self._scale)
        if before.clean_steps + 1 == _DOUBLE_SCALE_AFTER:
            return LossScale(scale=before.scale * 2)
        return LossScale(scale=before.scale, clean_steps=before.clean_steps + 1)
