"""Import TensorRT-RTX, parse a model and build it, with nothing of ours."""

import importlib
import sys


def main(model: str) -> None:
    api = importlib.import_module("tensorrt_rtx")
    logger = api.Logger(api.Logger.ERROR)
    builder = api.Builder(logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        sys.exit("TensorRT cannot parse the model.")
    if builder.build_serialized_network(network, builder.create_builder_config()) is None:
        sys.exit("TensorRT cannot build the model.")


if __name__ == "__main__":
    main(sys.argv[1])
