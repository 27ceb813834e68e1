// Which rows of a product each work-group takes.
//
// A *place* counts rows in order of their groups, and a *band* is places of one group. The tables are ints:
//   bands[most_bands][3]  its group, first place and row count. Those that the groups leave over have no rows. The
//                         group after the last is that of expert ids out of range, whose rows get zeros.
//   order[rows]           for experts, the row at each place
//   cursors[groups + 1]   for experts, each one's row count and later its next free place

// As in operations.cpp.
typedef struct {
  long tables;  // in bytes from the start of their buffer
  int grouping;
  int rows;
  int groups;
  int band_rows;
  int most_bands;
  int out_of_range;
} Routing;

typedef struct {
  int group;
  int first_place;
  int rows;
} Band;

INLINE global int* order_of(Bytes workspace, Routing routing) {
  return (global int*)(workspace + routing.tables) + 3L * routing.most_bands;
}

INLINE Band band_at(Bytes workspace, Routing routing, int index) {
  if (routing.grouping == DENSE) {
    const Band band = {0, index * routing.band_rows, min(routing.band_rows, routing.rows - index * routing.band_rows)};
    return band;
  }
  return ((global Band*)(workspace + routing.tables))[index];
}

// In the output.
INLINE int row_of(Bytes workspace, Routing routing, Band band, int index) {
  return routing.grouping == EXPERTS ? order_of(workspace, routing)[band.first_place + index]
                                     : band.first_place + index;
}

#ifdef ELEMENTWISE
// -1 for a row that is skipped.
INLINE int expert_of(Routing routing, long id) {
  return id >= 0 && id < routing.groups ? id : routing.out_of_range == NYB_OUT_OF_RANGE_SKIP ? -1 : routing.groups;
}

// Gives how many bands there are, which is none if the groups do not cover x.
INLINE int list_bands(global Band* bands, Routing routing, global int* cursors, Bytes data, View given,
                      global long* kept, long16 fault) {
  const bool experts = routing.grouping == EXPERTS;
  int count = 0;
  int place = 0;
  for (int group = 0; group < routing.groups + experts; ++group) {
    const long value = experts ? cursors[group] : integer_at(data, given, group);
    const int start = routing.grouping == ENDS ? place : 0;
    if (value < start || value - start > routing.rows - place) {
      report(kept, fault, FAULT_GROUP, group, value);
      return 0;
    }
    if (experts) cursors[group] = place;
    for (const int end = place + (int)(value - start); place < end; place = min(place + routing.band_rows, end)) {
      const Band band = {group, place, min(routing.band_rows, end - place)};
      bands[count++] = band;
    }
  }
  if (experts || place == routing.rows) return count;
  report(kept, fault, FAULT_GROUPS, 0, place);
  return 0;
}

// One work-group.
kernel void route(Bytes workspace, Routing routing, Bytes data, View given, global long* kept, long16 fault) {
  const int item = get_local_id(0);
  const int items = get_local_size(0);
  const int ids = routing.grouping == EXPERTS ? routing.rows : 0;
  global Band* bands = (global Band*)(workspace + routing.tables);
  global int* order = order_of(workspace, routing);
  global int* cursors = order + ids;
  for (int group = item; routing.grouping == EXPERTS && group <= routing.groups; group += items) cursors[group] = 0;
  barrier(CLK_GLOBAL_MEM_FENCE);
  for (int row = item; row < ids; row += items) {
    const long id = integer_at(data, given, row);
    const int expert = expert_of(routing, id);
    if (expert == routing.groups && routing.out_of_range == NYB_OUT_OF_RANGE_ERROR)
      report(kept, fault, FAULT_EXPERT_ID, row, id);
    if (expert >= 0) atomic_inc(cursors + expert);
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  if (item == 0) {
    const Band none = {0, 0, 0};
    for (int band = list_bands(bands, routing, cursors, data, given, kept, fault); band < routing.most_bands; ++band)
      bands[band] = none;
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  for (int row = item; row < ids; row += items) {
    const int expert = expert_of(routing, integer_at(data, given, row));
    if (expert >= 0) order[atomic_inc(cursors + expert)] = row;
  }
}
#endif
