// The unary operations, in f32.

kernel void unary(int op, Bytes x_data, View x, Bytes out_data, View out, long rows) {
  long row, first;
  if (!own_piece(rows, x.columns, RUN, &row, &first)) return;
  float16 values = get_run(x, x_data + row_offset(x, row), first);
  if (op == NYB_SQRT || op == NYB_RSQRT) values = sqrt(values);
  if (op == NYB_RSQRT || op == NYB_RECIPROCAL) values = 1.0f / values;
  if (op == NYB_LOG) values = log(values);
  if (op == NYB_RELU) values = select(values, (float16)0, x.type == NYB_I32 ? as_int16(values) < 0 : values <= 0);
  if (op == NYB_LOGICAL_NOT) values = as_float16((as_int16(values) == 0) & 1);
  put_run(out, out_data + row_offset(out, row), first, values);
}
