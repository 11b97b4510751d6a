/* The C interface of a library that graphopt compiled.
 *
 * A library exports one function, graphopt_entry. It keeps no state between calls except a cache
 * of plans, each thread's observer, and the instances and packs that the caller opens. Every
 * function may be called from any thread. Later versions only append members, to structs that the
 * library fills. */
#ifndef GRAPHOPT_ABI_H
#define GRAPHOPT_ABI_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C. */

/* The least abi_version, and the first that have the members marked "from version N". */
#define GRAPHOPT_ABI_VERSION 1
#define GRAPHOPT_ABI_LISTS_SAVED 2
#define GRAPHOPT_ABI_OBSERVES_STEPS 3
#define GRAPHOPT_ABI_HOLDS_TENSORS 4
#define GRAPHOPT_ABI_TELLS_DETERMINISM 5
#define GRAPHOPT_ABI_TAKES_ABSENT_TANGENTS 5
#define GRAPHOPT_ABI_TELLS_VIEWS 5
#define GRAPHOPT_ABI_HAS_INSTANCES 6
#define GRAPHOPT_ENTRY_NAME "graphopt_entry"
#define GRAPHOPT_ARENA_ALIGNMENT 64

typedef enum {
  GRAPHOPT_OK = 0,
  GRAPHOPT_BAD_ARGUMENT = 1, /* a guard failed; nothing was written */
  GRAPHOPT_BAD_INDEX = 2,    /* an index held in a tensor was out of range */
  GRAPHOPT_FAILED = 3        /* anything else: a division by zero, an op that libtorch refused */
} graphopt_status;

typedef struct {
  char message[1024];
} graphopt_error;

enum {
  GRAPHOPT_PARAMETER = 1 << 0,
  GRAPHOPT_BUFFER = 1 << 1,
  GRAPHOPT_INTEGER = 1 << 2, /* a size or other integer, passed as a 0-dim int64 tensor */
  GRAPHOPT_SAVED = 1 << 3,   /* backward reads this input or output, so it must stay unchanged */
  GRAPHOPT_MUTATED = 1 << 4, /* forward writes this input */
  GRAPHOPT_MUTATED_IN_BACKWARD = 1 << 5, /* backward writes this input; it is also SAVED */
  /* This gradient may be given its input's own memory, if no other tensor of the call shares it. */
  GRAPHOPT_MAY_REPLACE_INPUT = 1 << 6,
  GRAPHOPT_FROZEN = 1 << 7 /* `freeze` reads this input, and must run again when it changes */
};

/* What may give other last bits on each run of a GPU's library. */
enum {
  GRAPHOPT_VARYING_SUMS = 1 << 0, /* scatters, and attention's gradient */
  GRAPHOPT_VARYING_CONVOLUTIONS = 1 << 1
};

/* An input, output, tangent or gradient. */
typedef struct {
  const char* name;
  const char* type; /* for people: "f32[s0, 64]" */
  DLDataType dtype;
  int32_t rank;
  const int64_t* example_shape; /* the sizes and strides at capture */
  const int64_t* example_strides;
  uint32_t flags;
  /* A tangent's output, a gradient's input, or from version 5 the input that an output is a view
   * of. Otherwise -1. */
  int32_t of;
} graphopt_port;

typedef enum {
  GRAPHOPT_OWN_STORAGE = 0,   /* the caller allocates storage_bytes and stores it in `data` */
  GRAPHOPT_INPUT_STORAGE = 1, /* a view; byte_offset counts from input `owner`'s first element */
  GRAPHOPT_OUTPUT_STORAGE = 2 /* a view; shares `data` with the earlier output `owner` */
} graphopt_storage;

/* Where a result lives. Tangents and gradients always have their own, dense storage. */
typedef struct {
  DLTensor tensor; /* complete but for `data` */
  graphopt_storage storage;
  int32_t owner;
  size_t storage_bytes;
} graphopt_layout;

/* Everything that follows from the inputs' sizes. */
typedef struct {
  size_t arena_bytes;
  const graphopt_layout* outputs;
  const graphopt_layout* tangents;
  const graphopt_layout* gradients;
  size_t frozen_bytes; /* 0 unless the library was compiled with --freeze */
  /* For each gradient, a place in the arena that backward is done with by the time that it writes
   * that gradient; or -1. A caller may put any of the gradients there, to save memory. */
  const int64_t* gradient_offsets;
  size_t record_bytes; /* 0 on the CPU */
  /* From version 2. Of a filled arena, backward needs only the first header_bytes, and these
   * saved_count tensors, whose byte_offset counts from the arena's start. */
  size_t header_bytes;
  const DLTensor* saved;
  /* From version 4, for graphopt.load. It holds the last held_count of the saved tensors in
   * storage of their own, so that libtorch's ops get them without a copy, and needs less arena. */
  size_t arena_bytes_without_held;
} graphopt_plan;

/* The tensors of one call, each array in the order and of the length of the library's ports.
 * Null strides mean row-major. Outputs without their own storage are ignored. Backward reads only
 * the SAVED inputs and outputs, and forward reads neither tangents nor gradients. */
typedef struct {
  const DLTensor* inputs;
  const DLTensor* outputs;
  /* From version 5, on the CPU, a DLTensor of all zeros stands for the tangent of an output that
   * got no gradient. Products with it are skipped. */
  const DLTensor* tangents;
  const DLTensor* gradients;
  /* arena_bytes of aligned memory. Forward leaves in it what backward needs, and backward
   * overwrites that. It holds no pointers: to run backward twice, give the first run a copy. */
  void* arena;
  uint64_t seed; /* of the random numbers that this call draws */
  /* frozen_bytes of aligned memory, which `freeze` fills and any number of forward calls read. */
  void* frozen;

  /* Only a library for a GPU reads the rest. Its tensors, its arena and `frozen` are in the GPU's
   * memory, except for INTEGER inputs. A call only queues work, on this cudaStream_t. */
  void* stream;
  /* record_bytes of the host's memory, aligned to 8, in which forward notes the arena's plan. It
   * goes with the arena, and stands for it in `resume`. */
  void* record;
  /* Null, or a number in the GPU's memory that is added to `seed` as the kernels run, so that each
   * replay of a CUDA graph can draw anew. */
  const uint64_t* device_seed;
} graphopt_call;

/* Is told of each kernel and routine as it runs, or on a GPU as it is queued. Each `begin` gets its
 * `end`, also if the step fails, and the steps of a branch or a loop nest inside that one. */
typedef struct {
  void* context;
  /* `name` is such as "matmul" or "kernel_3", and `origin` gives its op, module and source line. */
  void (*begin)(void* context, const char* name, const char* origin);
  void (*end)(void* context);
} graphopt_observer;

/* What the library has computed and packed from FROZEN inputs, for all sizes and entry points. */
typedef struct graphopt_packs graphopt_packs;

/* A value for each parameter and buffer. Its state, which is those that some entry point writes, is
 * its own. The rest are its weights, which it shares with other instances until it replaces them.
 */
typedef struct graphopt_instance graphopt_instance;

/* One entry point. graphopt_entry gives the first. */
typedef struct graphopt_library {
  uint32_t abi_version;
  int32_t input_count, output_count, tangent_count, gradient_count;
  const graphopt_port *inputs, *outputs, *tangents, *gradients;
  int32_t has_backward;
  int32_t forward_is_random, backward_is_random; /* whether `seed` matters */
  /* A JSON object: "compiler", "arch", "fallbacks", and the graph file's "metadata". */
  const char* description;

  /* Checks the inputs and plans for their sizes and the calling thread's OpenMP thread count, or
   * their GPU. Plans are cached, so this is cheap. Each plan obtained must be released. */
  graphopt_status (*prepare)(const DLTensor* inputs, const graphopt_plan** plan,
                             graphopt_error* error);
  /* Obtains the plan of the forward call that filled `arena`. */
  graphopt_status (*resume)(const void* arena, const graphopt_plan** plan, graphopt_error* error);
  void (*release)(const graphopt_plan* plan);
  graphopt_status (*forward)(const graphopt_plan* plan, const graphopt_call* call,
                             graphopt_error* error);
  graphopt_status (*backward)(const graphopt_plan* plan, const graphopt_call* call,
                              graphopt_error* error);
  /* Computes and packs all that depends only on the FROZEN inputs, for forward calls with this
   * plan. It uses the call's inputs, arena and `frozen`. */
  graphopt_status (*freeze)(const graphopt_plan* plan, const graphopt_call* call,
                            graphopt_error* error);
  /* Whether some sizes come from the data. The plan from `prepare` then has room for the largest,
   * and after forward, `resume` gives the one with the outputs' and the tangents' real sizes. */
  int32_t has_late_sizes;
  /* Null, or for each input either null or the value that came with the model's file, laid out as
   * its port's example. These are read-only, so a MUTATED input is passed as a copy. */
  const void* const* weights;
  DLDeviceType device_type; /* kDLCPU or kDLCUDA */
  /* Waits for the call's stream, and reports a failure in the work that was queued, such as an
   * index out of range. Without it, the first call after the failure reports that. */
  graphopt_status (*synchronize)(const graphopt_plan* plan, const graphopt_call* call,
                                 graphopt_error* error);
  /* From version 2. */
  int32_t saved_count;
  int32_t has_checkpoints; /* whether the model uses activation checkpointing */
  /* From version 3. Sets the observer of this thread's calls, or none; returns the one before. */
  const graphopt_observer* (*observe)(const graphopt_observer* observer);
  int32_t held_count; /* from version 4 */
  uint32_t varying;   /* from version 5: GRAPHOPT_VARYING_ flags */

  /* The rest is from version 6. All of its functions serve every entry point, on the CPU alone. */
  const char* name;
  int32_t entry_count;
  const struct graphopt_library* const* entries;

  /* Null if memory has run out. Packs hold for as long as no FROZEN input changes. */
  graphopt_packs* (*open_packs)(void);
  void (*close_packs)(graphopt_packs* packs);
  /* As `forward`, but needs neither `freeze` nor the call's `frozen`. It adds to `packs` what they
   * lack for this plan. Calls on several threads may share them. */
  graphopt_status (*forward_packed)(const graphopt_plan* plan, const graphopt_call* call,
                                    graphopt_packs* packs, graphopt_error* error);

  /* The new instance has the values of `original`, or if that is null the stored ones. */
  graphopt_status (*open_instance)(const graphopt_instance* original, graphopt_instance** instance,
                                   graphopt_error* error);
  void (*close_instance)(graphopt_instance* instance);
  /* Fills in those of the entry point's inputs that are parameters or buffers, and gives the packs
   * that go with them. Both last until the instance is next set, loaded or closed. */
  graphopt_status (*bind_instance)(const graphopt_instance* instance,
                                   const struct graphopt_library* entry, DLTensor* inputs,
                                   graphopt_packs** packs, graphopt_error* error);
  /* Describes the instance's own memory, which is only to be read, and lasts as long. */
  graphopt_status (*get_tensor)(const graphopt_instance* instance, const char* name,
                                DLTensor* tensor, graphopt_error* error);
  /* Writes a safetensors file of all values, or of the state. It replaces `path` whole, or fails.
   */
  graphopt_status (*save_tensors)(const graphopt_instance* instance, const char* path,
                                  int32_t only_state, graphopt_error* error);
  /* These three must not run while the instance is in use. If one fails, it has changed nothing. */
  graphopt_status (*set_tensor)(graphopt_instance* instance, const char* name,
                                const DLTensor* value, graphopt_error* error);
  /* Takes the values in a safetensors file. Weights stay mapped from it, so until the instance is
   * closed the file may be removed or renamed over, but not written to. */
  graphopt_status (*load_tensors)(graphopt_instance* instance, const char* path,
                                  graphopt_error* error);
  /* Gives the state its stored values again; or if it has none, the first that it was given. */
  graphopt_status (*reset_state)(graphopt_instance* instance, graphopt_error* error);
} graphopt_library;

typedef const graphopt_library* (*graphopt_entry_function)(void);
const graphopt_library* graphopt_entry(void);

/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
