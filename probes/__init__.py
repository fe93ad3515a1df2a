"""Networks, losses, metrics, LightningModules and callbacks. This package sees tensors only."""

from probes.bank import ProbeBank
from probes.classifier import BinaryProbe, ClassifierProbe
from probes.dibs_recorder import DibsRecorder
from probes.direct_steps import DirectSteps
from probes.effort import dibs, online_code, surplus
from probes.networks import feed_forward, projection
from probes.parts import Member
from probes.plateau import Plateau
from probes.portions import PortionSchedule, fit_portions, online_code_of
from probes.regression import Levels, RegressionProbe
from probes.structural import DepthProbe, DistanceProbe
from probes.variational import VariationalCode, make_bayesian

__all__ = [
    "BinaryProbe",
    "ClassifierProbe",
    "DepthProbe",
    "DibsRecorder",
    "DirectSteps",
    "DistanceProbe",
    "Levels",
    "Member",
    "Plateau",
    "PortionSchedule",
    "ProbeBank",
    "RegressionProbe",
    "VariationalCode",
    "dibs",
    "feed_forward",
    "fit_portions",
    "make_bayesian",
    "online_code",
    "online_code_of",
    "projection",
    "surplus",
]
