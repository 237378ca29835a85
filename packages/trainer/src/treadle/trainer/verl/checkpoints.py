"""Recognises verl's checkpoints, whose weights are in shards that only verl reads."""

from pathlib import Path

from treadle.protocol import UserError


def refuse_checkpoint(model: str) -> None:
    """Raises, with the way on, if `model` is a part of such a checkpoint and holds no whole model."""
    path = Path(model)
    if _is_whole(path) or not path.is_dir():
        return
    if (newest := path / "latest_checkpointed_iteration.txt").is_file():
        path /= f"global_step_{newest.read_text().strip()}"
    exported = path.parents[:2] if path.name == "huggingface" else ()
    for actor in (path / "actor", path, *exported):
        sharded = any(actor.glob("model_world_size_*_rank_0.pt"))
        if not (sharded or any((actor / part / "dist_ckpt").is_dir() for part in ("", "model", "extra"))):
            continue
        problem = f"model.path: {model} is a checkpoint of verl's."
        for whole in filter(_is_whole, (actor / "huggingface", actor / "model/huggingface")):
            raise UserError(f"{problem} Its model is in {whole}: name that folder.")
        raise UserError(
            f"{problem} Where verl is installed, merge its shards, and then name the new folder:\n"
            f"  python -m verl.model_merger merge --backend {'fsdp' if sharded else 'megatron'} "
            f"--local_dir {actor} --target_dir merged"
        )


def _is_whole(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
