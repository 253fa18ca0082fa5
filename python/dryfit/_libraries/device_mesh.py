"""torch's DeviceMesh: its cost on the host must not grow with the job's size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._torch import Front

library = Library("torch", newest_known="2.16")
_MESH = "torch.distributed.device_mesh"
_MANY_RANKS = 256


class _RankMap(tuple[int, ...]):
    """Every mesh lists all the job's ranks, and DTensor compares two meshes in most operations."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or tuple.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


@library.on_gpu(_MESH)
def _share_rank_maps(front: Front, module: Any) -> None:
    known: dict[tuple[int, ...], _RankMap] = {}

    def initialise(original: Any, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        ranks = getattr(mesh, "_flatten_rank_map", ())
        if len(ranks) >= _MANY_RANKS:
            mesh._flatten_rank_map = known.get(ranks) or known.setdefault(ranks, _RankMap(ranks))

    if front.gpu.job.world_size >= _MANY_RANKS:
        front.patches.wrap(module.DeviceMesh, "__init__", initialise)


@library.on_gpu(_MESH)
def _skip_the_groups_of_others(front: Front, module: Any) -> None:
    """Each rank asks for every group of the mesh. One that it is not in only uses up a name."""
    from torch.distributed import distributed_c10d as c10d

    job = front.gpu.job

    def new_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        ranks = kwargs.get("ranks")
        if ranks is None or job.rank in ranks or kwargs.get("use_local_synchronization"):
            return original(*args, **kwargs)
        c10d._process_group_name(ranks, use_hashed_name=False)
        return c10d.GroupMember.NON_GROUP_MEMBER

    front.patches.wrap(module, "new_group", new_group)
