"""Places engines and samplers, in this process or on Ray, behind handles whose methods are awaited."""

from treadle.trainer.cluster.engines import EngineHandle
from treadle.trainer.cluster.opening import open_cluster, prepare_process
from treadle.trainer.cluster.ranks import Cluster, RankLost
from treadle.trainer.cluster.samplers import Samplers
from treadle.trainer.cluster.worker import Role, Worker

__all__ = [
    "Cluster",
    "EngineHandle",
    "RankLost",
    "Role",
    "Samplers",
    "Worker",
    "open_cluster",
    "prepare_process",
]
