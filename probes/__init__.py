"""Networks, losses, metrics, LightningModules and callbacks. This package sees tensors only."""

from probes.bank import Member, ProbeBank
from probes.classifier import BinaryProbe, ClassifierProbe
from probes.dibs_recorder import DibsRecorder
from probes.effort import dibs, online_code
from probes.networks import feed_forward, projection
from probes.plateau import Plateau
from probes.portions import PortionSchedule, fit_portions, online_code_of
from probes.regression import RegressionProbe
from probes.structural import DepthProbe, DistanceProbe

__all__ = [
    "BinaryProbe",
    "ClassifierProbe",
    "DepthProbe",
    "DibsRecorder",
    "DistanceProbe",
    "Member",
    "Plateau",
    "PortionSchedule",
    "ProbeBank",
    "RegressionProbe",
    "dibs",
    "feed_forward",
    "fit_portions",
    "online_code",
    "online_code_of",
    "projection",
]
