"""From a Relax module to an artifact, for each target."""
