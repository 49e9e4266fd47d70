"""Objectives: functions from a model's outputs and a batch to a sum of losses and their count."""

from ftrain.objectives.preferences import Pairs as Pairs
from ftrain.objectives.preferences import dpo as dpo
from ftrain.objectives.targets import classes as classes
from ftrain.objectives.targets import logits_in as logits_in
from ftrain.objectives.targets import next_token as next_token
from ftrain.objectives.targets import score as score
