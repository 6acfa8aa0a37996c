"""A data module that serves a manager's loaders."""

from collections.abc import Sequence

from ..loader import Loader
from ..manager import PipelineManager
from ._bases import DataModuleBase
from ._ranks import follow_strategy


class LifecycleDataModule(DataModuleBase):
    """Serves a manager's loaders by name, sharded as the trainer's strategy needs.

    Args:
        manager: The manager that holds the loaders.
        train: The name of the training loader.
        val: The name of the validation loader, or several. None is "val", if the manager has it.
        test: The name of the test loader, or several. None is "test".
        predict: The name of the loader to predict on, or several. None is "predict".
    """

    def __init__(
        self,
        manager: PipelineManager,
        *,
        train: str = "train",
        val: str | Sequence[str] | None = None,
        test: str | Sequence[str] | None = None,
        predict: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.manager = manager
        self._names = {"train": train, "val": val, "test": test, "predict": predict}

    def train_dataloader(self) -> Loader | list[Loader]:
        """Lightning's hook for the training data.

        Returns:
            The loader that `train` names.

        Raises:
            UnknownLoaderError: The manager has no loader of that name.
        """
        return self._loaders("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        """Lightning's hook for the validation data.

        Returns:
            The loaders that `val` names. None at all, if it was left out and there is no "val".

        Raises:
            UnknownLoaderError: The manager has no loader of a name that was given.
        """
        if self._names["val"] is None and "val" not in self.manager:
            return []
        return self._loaders("val")

    def test_dataloader(self) -> Loader | list[Loader]:
        """Lightning's hook for the test data.

        Returns:
            The loaders that `test` names.

        Raises:
            UnknownLoaderError: The manager has no loader of such a name.
        """
        return self._loaders("test")

    def predict_dataloader(self) -> Loader | list[Loader]:
        """Lightning's hook for the data to predict on.

        Returns:
            The loaders that `predict` names.

        Raises:
            UnknownLoaderError: The manager has no loader of such a name.
        """
        return self._loaders("predict")

    def _loaders(self, stage: str) -> Loader | list[Loader]:
        if self.trainer is not None:
            follow_strategy(self.manager, self.trainer)
        names = self._names[stage] or stage
        return self.manager[names] if isinstance(names, str) else [self.manager[n] for n in names]
