"""Loaders under Hugging Face's `Trainer` and `accelerate`. It needs the `hf` extra."""

try:
    from dali_mix.hf.prepared import PreparedLoader, prepare
    from dali_mix.hf.trainer import Trainer
except ModuleNotFoundError as error:
    raise ImportError(f'dali_mix.hf needs {error.name}: pip install "dali_mix[hf]"') from error

__all__ = ["PreparedLoader", "Trainer", "prepare"]
