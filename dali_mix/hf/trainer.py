"""`transformers.Trainer` with loaders in the place of data sets."""

import inspect
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import EvalLoopOutput, unwrap_peft_model

from dali_mix.engine.base_loader import BaseLoader
from dali_mix.hf import checkpoints, losses
from dali_mix.hf.checks import check_trainer
from dali_mix.hf.inputs import InputsLoader, ModelInputs, has_targets, repeat_last_row
from dali_mix.hf.weights import load_renamed
from dali_mix.loader import Loader


class Trainer(transformers.Trainer):
    """`transformers.Trainer` that takes a loader wherever that takes a data set.

    The model gets `pixel_values`, `labels` if the data has any, and the fields that its `forward`
    names, or all of them with `remove_unused_columns=False`. Predictions have one row for each
    sample, in the data set's order, and `eval_loss` is the mean over the samples.

    The loader sets a classifier's `config.problem_type`. Class labels, also mixed or smoothed, get
    cross-entropy, with `label_smoothing_factor` if that is set. `multi_label=True` gets binary
    cross-entropy, and `values=` mean squared error. Segmentation uses the model's own loss.
    `targets="pair"` and several views need a `compute_loss_func`, whose `num_items_in_batch` counts
    samples. So do soft labels for CvT, which has its loss built in.

    Each checkpoint holds the loader's state in `dali_mix_loader_0.json`, with `samples_per_step`
    and `steps_per_epoch`. It is refused if the data or either number has changed, unless
    `ignore_data_skip=True`, which resumes at the start of an epoch. Weights that transformers saves
    under older names, as for ViT, and then misses when it resumes, are loaded too.

    Beside what `prepare` refuses, these are errors:

    - a `DetectionLoader`, a `data_collator`, several GPUs in one process, several views in
      evaluation, or an `update` of the batch size during training;
    - a model whose `problem_type`, `num_labels`, class numbers or ignore index contradict the
      loader's, or an image processor with another mean or std;
    - `auto_find_batch_size`, or a `per_device_train_batch_size`, `data_seed`,
      `dataloader_drop_last` or `train_sampling_strategy` that is set and contradicts the loader.
    """

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, BaseLoader):
            return super().get_train_dataloader()
        adapted = self._adapted(loader, train=True)
        self._train_batch_size = loader.batch_size
        return adapted

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(loader, str):
            loader = self.eval_dataset[loader]  # type: ignore[index]
        if not isinstance(loader, BaseLoader):
            return super().get_eval_dataloader(eval_dataset)
        return self._adapted(loader, train=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, BaseLoader):
            return super().get_test_dataloader(test_dataset)
        return self._adapted(test_dataset, train=False)

    def _adapted(self, loader: BaseLoader, train: bool) -> InputsLoader:
        check_trainer(self, loader, train)
        model: Any = self.model
        wanted = [
            *inspect.signature(unwrap_peft_model(model).forward).parameters,
            *self.label_names,
        ]
        adapted = InputsLoader(
            self.accelerator, loader, wanted if self.args.remove_unused_columns else None
        )
        if isinstance(loader, Loader) and has_targets(loader):
            losses.set_loss(model, loader)
            if self.label_smoother:
                self.label_smoother = losses.SoftLabelSmoother(self.label_smoother.epsilon)
        return adapted

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The base class would count each entry of a soft label as a sample."""
        if not (batch_samples and isinstance(batch_samples[0], ModelInputs)):
            return super()._get_num_items_in_batch(batch_samples, device)
        if not self.compute_loss_func or "labels" not in batch_samples[0]:
            return None  # so the model returns its batch's mean, and Trainer averages those
        count = sum(len(_first(batch["labels"])) for batch in batch_samples)
        counts = torch.full((1,), count, device=device)
        if not self.args.average_tokens_across_devices:
            return counts[0]
        # The loss is multiplied by the ranks later on, and evaluation needs this rank's own mean.
        if not batch_samples[0].train:
            return counts[0] * self.args.world_size
        return self.accelerator.gather(counts).sum()

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> EvalLoopOutput:
        given = self.args.per_device_eval_batch_size
        if isinstance(dataloader, InputsLoader):
            self.args.per_device_eval_batch_size = dataloader.batch_size  # which weighs each loss
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.args.per_device_eval_batch_size = given

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(inputs, ModelInputs) or inputs.valid_rows is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        # Padding must stay out of the mean loss. A rank that has nothing else still runs the
        # model, as FSDP needs, and all its results are dropped.
        valid = ModelInputs({name: rows[: inputs.valid_rows or 1] for name, rows in inputs.items()})
        loss, *outputs = super().prediction_step(model, valid, *arguments, **options)
        return loss, *recursively_apply(repeat_last_row, outputs, len(inputs["pixel_values"]))

    def _step_sizes(self, loader: BaseLoader) -> dict[str, int]:
        """What turns a checkpoint's `global_step` into a place in the data."""
        return {
            "samples_per_step": self.get_total_train_batch_size(self.args),
            "steps_per_epoch": -(-len(loader) // self.args.gradient_accumulation_steps),
        }

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(loader := self.train_dataset, BaseLoader) and self.args.should_save:
            sizes = self._step_sizes(loader)
            checkpoints.save_state(checkpoints.state_file(output_dir), loader, **sizes)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        loader = self.train_dataset
        if not checkpoint or not isinstance(loader, BaseLoader) or self.args.ignore_data_skip:
            return
        advice = "ignore_data_skip=True resumes at the start of an epoch instead."
        try:
            state = checkpoints.load_state(checkpoints.state_file(checkpoint), loader)
        except ValueError as error:
            raise ValueError(f"{error} Under Trainer, {advice}") from None
        for name, size in self._step_sizes(loader).items():
            if state.get(name, size) != size:
                raise ValueError(
                    f"expected the {state[name]} {name.replace('_', ' ')} of {checkpoint}, got "
                    f"{size}, with which Trainer would repeat or lose samples. Keep batch_size × "
                    f"ranks × gradient_accumulation_steps the same; {advice}"
                )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._loading = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading = str(self.state.best_model_checkpoint)
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        if missing and unexpected and isinstance(self.model, transformers.PreTrainedModel):
            missing = load_renamed(self.model, self._loading, missing)
            load_result = type(load_result)(missing, unexpected if missing else [])
        super()._issue_warnings_after_load(load_result)


def _first(labels: Any) -> torch.Tensor:
    return labels[0] if isinstance(labels, tuple) else labels
