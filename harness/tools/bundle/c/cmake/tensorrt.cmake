# Adds the machine's own TensorRT to the runtime. TensorRT_ROOT names a folder that holds one.
option(HARNESS_TENSORRT "Run engines, with TensorRT 10, 11 or RTX" ${HARNESS_HAS_ENGINES})
if(NOT HARNESS_TENSORRT)
  target_sources(harness PRIVATE src/no_tensorrt.cc)
  return()
endif()

set(roots ${TensorRT_ROOT} $ENV{TensorRT_ROOT})
find_path(TensorRT_INCLUDE_DIR NvInfer.h HINTS ${roots} PATH_SUFFIXES include)
find_library(TensorRT_LIBRARY NAMES nvinfer tensorrt_rtx NAMES_PER_DIR
  HINTS ${roots} PATH_SUFFIXES lib)
find_library(TensorRT_PARSER NAMES nvonnxparser tensorrt_onnxparser_rtx NAMES_PER_DIR
  HINTS ${roots} PATH_SUFFIXES lib)
# TensorRT's headers include this one. Nothing of CUDA is linked.
find_path(TensorRT_CUDA_INCLUDE_DIR cuda_runtime_api.h
  HINTS ${CUDAToolkit_ROOT} $ENV{CUDA_PATH} PATHS /usr/local/cuda PATH_SUFFIXES include)

foreach(part INCLUDE_DIR LIBRARY PARSER CUDA_INCLUDE_DIR)
  if(NOT TensorRT_${part})
    message(FATAL_ERROR "This artifact needs TensorRT with its headers, and TensorRT_${part} was "
                        "not found. Set TensorRT_ROOT or CUDAToolkit_ROOT, or compile the model "
                        "with --target cuda, which needs neither.")
  endif()
endforeach()

target_sources(harness PRIVATE src/tensorrt.cc)
target_include_directories(harness
  SYSTEM PRIVATE "${TensorRT_INCLUDE_DIR}" "${TensorRT_CUDA_INCLUDE_DIR}")
target_link_libraries(harness PRIVATE "${TensorRT_LIBRARY}" "${TensorRT_PARSER}")
if(TensorRT_LIBRARY MATCHES "tensorrt_rtx[^/]*$")
  target_compile_definitions(harness PRIVATE HARNESS_TENSORRT_RTX)
endif()
