"""Placements, types, their parser, mesh shapes, and which indices a rank holds."""
