"""Where each part of a model runs. A pure function of the model, the rules and each device's memory."""

from skerry.planning.placement.capacity import plan_limits
from skerry.planning.placement.plan import Choice, Device, Footprint, Hardware, Placement, Share, Split, Stage
from skerry.planning.placement.planner import plan_placement
from skerry.planning.placement.usage import Usage, stored_usage, usage_metadata

__all__ = [
    "Choice",
    "Device",
    "Footprint",
    "Hardware",
    "Placement",
    "Share",
    "Split",
    "Stage",
    "Usage",
    "plan_limits",
    "plan_placement",
    "stored_usage",
    "usage_metadata",
]
