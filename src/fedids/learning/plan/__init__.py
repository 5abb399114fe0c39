"""Agreeing on a training's inputs and classes, and turning a site's flows into examples."""
