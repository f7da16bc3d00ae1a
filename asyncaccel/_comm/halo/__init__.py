"""Halos: keeping copies of other ranks' rows up to date."""

from .halo import Halo

__all__ = ["Halo"]
