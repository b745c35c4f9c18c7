"""Finding the stage and the node at fault in a build, and the least that shows it."""
