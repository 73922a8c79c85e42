"""Times `replaydb import` beside the loaders of Minari, TensorFlow Datasets and LeRobot."""
