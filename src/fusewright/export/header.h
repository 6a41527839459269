/* A model that Fusewright exported for $target.
   Link with $name.o, $libraries. */

#ifndef ${name}_header
#define ${name}_header

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${name}_size_count = $size_count, ${name}_input_count = $input_count, ${name}_output_count = $output_count };
enum { ${name}_max_rank = $most_axes };

/* The sizes that each run is given, in this order. Like the next two lists, it ends with a null name. */
static const struct ${name}_size {
    const char *name;
    int64_t least, greatest;
} ${name}_sizes[] = {
$sizes
};

/* Tensors are dense and row-major. Where the scale is not 0, real = scale * (stored - zero_point). */
struct ${name}_tensor {
    const char *name, *type, *shape;
    int element_bytes, rank;
    double scale;
    int zero_point;
    const char *const *labels; /* Unless this is null, each element stands for the string at that position here. */
};
$labels
static const struct ${name}_tensor ${name}_inputs[] = {
$inputs
};

static const struct ${name}_tensor ${name}_outputs[] = {
$outputs
};

typedef struct $name $name;

/* Reads $name.weights from this path, and gives NULL on failure. 0 threads means all usable cores. */
$name *${name}_open(const char *weights_path, int threads);

/* Gives 0 on success. `sizes` may be NULL if there are none. No output may overlap another array.
   Runs of one $name take turns; open several to run side by side. */
int ${name}_run($name *, const int64_t *sizes, const void *const *inputs, void *const *outputs);

/* Takes the state that is kept from run to run, if there is any, back to what it was at first. */
void ${name}_reset($name *);

void ${name}_close($name *);

/* The bytes of a tensor at these sizes, or -1 on failure. Its extents go to `shape`, unless that is NULL.
   For an output whose length depends on the data, this is the room to give it. */
int64_t ${name}_input_shape(const int64_t *sizes, int input, int64_t *shape);
int64_t ${name}_output_shape(const int64_t *sizes, int output, int64_t *shape);

/* The same for an output as the last run left it. */
int64_t ${name}_result_shape(const $name *, int output, int64_t *shape);

/* Why this thread's last failed call failed. */
const char *${name}_error(void);

#ifdef __cplusplus
}
#endif

#endif
