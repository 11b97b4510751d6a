// The calls of cuDNN that graphopt makes. The real headers check them when nvcc compiles.
#pragma once

#include <cuda_runtime.h>

enum cudnnStatus_t {
  CUDNN_STATUS_SUCCESS,
  CUDNN_STATUS_BAD_PARAM,
  CUDNN_STATUS_NOT_SUPPORTED,
  CUDNN_STATUS_EXECUTION_FAILED,
};
enum cudnnDataType_t { CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE };
enum cudnnTensorFormat_t { CUDNN_TENSOR_NCHW, CUDNN_TENSOR_NHWC };
enum cudnnMathType_t { CUDNN_DEFAULT_MATH, CUDNN_TENSOR_OP_MATH, CUDNN_FMA_MATH };
enum cudnnConvolutionMode_t { CUDNN_CROSS_CORRELATION };
enum cudnnConvolutionFwdAlgo_t : int {};
enum cudnnConvolutionBwdDataAlgo_t : int {};
enum cudnnConvolutionBwdFilterAlgo_t : int {};

using cudnnHandle_t = struct cudnnContext*;
using cudnnTensorDescriptor_t = struct cudnnTensorStruct*;
using cudnnFilterDescriptor_t = struct cudnnFilterStruct*;
using cudnnConvolutionDescriptor_t = struct cudnnConvolutionStruct*;

#pragma GCC visibility push(default)
namespace emulation {

template <class Algorithm>
struct Guess {
  Algorithm algo;
  cudnnStatus_t status;
  cudnnMathType_t mathType;
};

// The three calls for one result, which differ only in the order of their tensors.
template <class First, class Second, class Result, class Algorithm>
struct Direction {
  static cudnnStatus_t guess(cudnnHandle_t, First, Second, cudnnConvolutionDescriptor_t, Result,
                             int, int*, Guess<Algorithm>*);
  static cudnnStatus_t measure(cudnnHandle_t, First, Second, cudnnConvolutionDescriptor_t, Result,
                               Algorithm, size_t*);
  static cudnnStatus_t run(cudnnHandle_t, const void*, First, const void*, Second, const void*,
                           cudnnConvolutionDescriptor_t, Algorithm, void*, size_t, const void*,
                           Result, void*);
};
using Tensor = cudnnTensorDescriptor_t;
using Forward = Direction<Tensor, cudnnFilterDescriptor_t, Tensor, cudnnConvolutionFwdAlgo_t>;
using ToData = Direction<cudnnFilterDescriptor_t, Tensor, Tensor, cudnnConvolutionBwdDataAlgo_t>;
using ToFilter =
    Direction<Tensor, Tensor, cudnnFilterDescriptor_t, cudnnConvolutionBwdFilterAlgo_t>;

}  // namespace emulation

#define cudnnGetConvolutionForwardAlgorithm_v7 emulation::Forward::guess
#define cudnnGetConvolutionForwardWorkspaceSize emulation::Forward::measure
#define cudnnConvolutionForward emulation::Forward::run
#define cudnnGetConvolutionBackwardDataAlgorithm_v7 emulation::ToData::guess
#define cudnnGetConvolutionBackwardDataWorkspaceSize emulation::ToData::measure
#define cudnnConvolutionBackwardData emulation::ToData::run
#define cudnnGetConvolutionBackwardFilterAlgorithm_v7 emulation::ToFilter::guess
#define cudnnGetConvolutionBackwardFilterWorkspaceSize emulation::ToFilter::measure
#define cudnnConvolutionBackwardFilter emulation::ToFilter::run

const char* cudnnGetErrorString(cudnnStatus_t);
cudnnStatus_t cudnnCreate(cudnnHandle_t*);
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t);
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t*);
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t*);
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t*);
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t);
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t);
cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t);
cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t, cudnnDataType_t, int, const int*,
                                         const int*);
cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t, cudnnDataType_t,
                                         cudnnTensorFormat_t, int, const int*);
cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t, int, const int*,
                                              const int*, const int*, cudnnConvolutionMode_t,
                                              cudnnDataType_t);
cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t, int);
cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t, cudnnMathType_t);
#pragma GCC visibility pop
