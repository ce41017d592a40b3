/* The defects, in the order of defects.tsv, which describes them. DEFECT=name switches one on, and name+other two. */
#ifndef DEFECTS_H
#define DEFECTS_H

#define DEFECTS(X) \
    X(calloc_overflow) \
    X(aligned_size_wraps) \
    X(class_edge) \
    X(aligned_class) \
    X(span_overhang) \
    X(live_count_wraps) \
    X(merge_keeps_clean) \
    X(merge_stale_tag) \
    X(grow_short_neighbour) \
    X(scavenge_keeps_block) \
    X(shrink_drops_page) \
    X(evict_forgets_unmap) \
    X(inbox_drain_capped) \
    X(exit_skips_class) \
    X(exit_unmaps_cache) \
    X(orphan_free_lost) \
    X(unchecked_mmap) \
    X(unchecked_commit) \
    X(lock_left_held) \
    X(failed_realloc_frees) \
    X(growth_wedged) \
    X(failed_purge_clean) \
    X(failed_unmap_unregisters) \
    X(transfer_aba) \
    X(inbox_lost_update) \
    X(racy_init) \
    X(grow_check_then_act) \
    X(purge_unlocked) \
    X(spin_test_then_set) \
    X(trim_lock_order) \
    X(fork_misses_lock)

#define ENUMERATOR(name) defect_##name,
enum defect { DEFECTS(ENUMERATOR) };
#undef ENUMERATOR

/* Written only by a constructor, so reading it orders no threads and hides no race. */
extern unsigned long long chosen_defects __attribute__((visibility("hidden")));

#define DEFECT(name) (chosen_defects >> defect_##name & 1)

#endif
