// The driver's types. Its functions are found by name; see contexts.cpp.
#pragma once

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_DEVICE };
using CUdevice = int;
using CUcontext = struct CUctx_st*;
