// Pack one uploaded panel into an image: texel (x, y) holds doubles 2x and 2x + 1 of row y.
//
// The packed matrix is `height` rows of `width` doubles, padded with zeros to `texel_rows` rows of
// `texel_columns` texels. The source is that matrix without padding, or its transpose.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

__kernel void pack_image(__global const double* restrict source, __write_only image2d_t packed,
                         uint width, uint height, uint texel_columns, uint texel_rows,
                         uint transpose) {
  const uint x = get_global_id(0), y = get_global_id(1);
  if (x >= texel_columns || y >= texel_rows) return;
  const size_t along = transpose ? height : 1, across = transpose ? 1 : width;
  const size_t first = 2 * x * along + y * across;
  double2 pair = 0.0;
  if (y < height && 2 * x < width) pair.x = source[first];
  if (y < height && 2 * x + 1 < width) pair.y = source[first + along];
  write_imageui(packed, (int2)(x, y), as_uint4(pair));
}
