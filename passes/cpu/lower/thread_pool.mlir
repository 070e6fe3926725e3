// A fork/join pool. thread_pool.py fills in the placeholders; `fields` defines %NAME_at for each
// field of the pool, and a few constants.
//
// A job's items are cut into chunks, and each thread owns a run of them, so that it meets the same
// data from kernel to kernel. A thread that has finished its own takes from the others. The caller
// waits for chunks, not for workers, so a worker that is asleep or descheduled delays nobody.

!ptr = !llvm.ptr

llvm.func @aligned_alloc(i64, i64) -> !ptr
llvm.func @free(!ptr)
llvm.func @memset(!ptr, i32, i64) -> !ptr
llvm.func @pthread_create(!ptr, !ptr, !ptr, !ptr) -> i32
llvm.func @pthread_join(i64, !ptr) -> i32
llvm.func @pthread_mutex_init(!ptr, !ptr) -> i32
llvm.func @pthread_mutex_destroy(!ptr) -> i32
llvm.func @pthread_mutex_lock(!ptr) -> i32
llvm.func @pthread_mutex_unlock(!ptr) -> i32
llvm.func @pthread_cond_init(!ptr, !ptr) -> i32
llvm.func @pthread_cond_destroy(!ptr) -> i32
llvm.func @pthread_cond_wait(!ptr, !ptr) -> i32
llvm.func @pthread_cond_broadcast(!ptr) -> i32
llvm.func @sched_yield() -> i32

// Where part `n` starts when `total` things are cut into `parts` near-equal parts.
llvm.func internal @cut(%total: i64, %n: i64, %parts: i64) -> i64 {
  %scaled = arith.muli %total, %n : i64
  %start = arith.divui %scaled, %parts : i64
  llvm.return %start : i64
}

// Claims one of `owner`'s chunks and runs it; false if none is left. A ticket counts unclaimed
// chunks down, so a positive one always belongs to the current job, whose fields are read after it.
llvm.func internal @run_chunk(%pool: !ptr, %owner: i64, %thread: i64) -> i1 {
  $fields
  %ticket_at = llvm.getelementptr %tickets_at[%owner] : (!ptr, i64) -> !ptr, !llvm.array<8 x i64>
  %left = llvm.atomicrmw sub %ticket_at, %c1 acquire : !ptr, i64
  %claimed = arith.cmpi sgt, %left, %c0 : i64
  scf.if %claimed {
    %threads = llvm.load %threads_at : !ptr -> i64
    %chunks = llvm.load %chunks_at : !ptr -> i64
    %items = llvm.load %items_at : !ptr -> i64
    %next_owner = arith.addi %owner, %c1 : i64
    %run_end = llvm.call @cut(%chunks, %next_owner, %threads) : (i64, i64, i64) -> i64
    %chunk = arith.subi %run_end, %left : i64
    %next_chunk = arith.addi %chunk, %c1 : i64
    %begin = llvm.call @cut(%items, %chunk, %chunks) : (i64, i64, i64) -> i64
    %end = llvm.call @cut(%items, %next_chunk, %chunks) : (i64, i64, i64) -> i64
    %workspace = llvm.load %workspace_at : !ptr -> !ptr
    %size = llvm.load %workspace_size_at : !ptr -> i64
    %skipped = arith.muli %size, %thread : i64
    %own_workspace = llvm.getelementptr %workspace[%skipped] : (!ptr, i64) -> !ptr, i8
    %task = llvm.load %task_at : !ptr -> !ptr
    %buffers = llvm.load %buffers_at : !ptr -> !ptr
    // Workers compute as the caller does, or the bits would depend on who took the chunk.
    %is_worker = arith.cmpi ne, %thread, %c0 : i64
    scf.if %is_worker {
      $adopt_floats
    }
    llvm.call %task(%buffers, %begin, %end, %own_workspace) : !ptr, (!ptr, i64, i64, !ptr) -> ()
  }
  llvm.return %claimed : i1
}

// Runs this thread's chunks, then what is left of every other thread's, and reports them done.
llvm.func internal @help(%pool: !ptr, %thread: i64) {
  $fields
  %threads = llvm.load %threads_at : !ptr -> i64
  %finished = scf.for %turn = %c0 to %threads step %c1 iter_args(%before = %c0) -> i64 : i64 {
    %unwrapped = arith.addi %thread, %turn : i64
    %owner = arith.remui %unwrapped, %threads : i64
    %after = scf.while (%count = %before) : (i64) -> i64 {
      %ran = llvm.call @run_chunk(%pool, %owner, %thread) : (!ptr, i64, i64) -> i1
      scf.condition(%ran) %count : i64
    } do {
    ^bb0(%count: i64):
      %more = arith.addi %count, %c1 : i64
      scf.yield %more : i64
    }
    scf.yield %after : i64
  }
  %0 = llvm.atomicrmw sub %unfinished_at, %finished release : !ptr, i64
  llvm.return
}

// Polls for some hundred microseconds, until `*cell == value` is as `wanted`. Returns `*cell`.
llvm.func internal @spin(%cell: !ptr, %value: i64, %wanted: i1) -> i64 {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %patience = arith.constant 20000 : i64
  %last, %unused = scf.while (%left = %patience) : (i64) -> (i64, i64) {
    %now = llvm.load %cell atomic acquire {alignment = 8} : !ptr -> i64
    %equal = arith.cmpi eq, %now, %value : i64
    %waiting = arith.xori %equal, %wanted : i1
    %patient = arith.cmpi sgt, %left, %zero : i64
    %again = arith.andi %waiting, %patient : i1
    scf.condition(%again) %now, %left : i64, i64
  } do {
  ^bb0(%now: i64, %left: i64):
    $spin_hint
    %less = arith.subi %left, %one : i64
    scf.yield %less : i64
  }
  llvm.return %last : i64
}

// A worker raises `sleepers` and then reads `epoch`; a caller raises `epoch` and then reads
// `sleepers`. So one of them sees the other, and no wake-up is lost.
llvm.func internal @sleep_during(%pool: !ptr, %epoch: i64) {
  $fields
  %0 = llvm.call @pthread_mutex_lock(%mutex_at) : (!ptr) -> i32
  %1 = llvm.atomicrmw add %sleepers_at, %c1 seq_cst : !ptr, i64
  %now = llvm.load %epoch_at atomic seq_cst {alignment = 8} : !ptr -> i64
  %idle = arith.cmpi eq, %now, %epoch : i64
  scf.if %idle {
    %2 = llvm.call @pthread_cond_wait(%wake_at, %mutex_at) : (!ptr, !ptr) -> i32
  }
  %3 = llvm.atomicrmw sub %sleepers_at, %c1 seq_cst : !ptr, i64
  %4 = llvm.call @pthread_mutex_unlock(%mutex_at) : (!ptr) -> i32
  llvm.return
}

llvm.func internal @wake_workers(%pool: !ptr) {
  $fields
  %0 = llvm.atomicrmw add %epoch_at, %c1 seq_cst : !ptr, i64
  %sleepers = llvm.load %sleepers_at atomic seq_cst {alignment = 8} : !ptr -> i64
  %any = arith.cmpi ne, %sleepers, %c0 : i64
  scf.if %any {
    %1 = llvm.call @pthread_mutex_lock(%mutex_at) : (!ptr) -> i32
    %2 = llvm.call @pthread_mutex_unlock(%mutex_at) : (!ptr) -> i32
    %3 = llvm.call @pthread_cond_broadcast(%wake_at) : (!ptr) -> i32
  }
  llvm.return
}

llvm.func internal @work(%pool: !ptr) -> !ptr {
  $fields
  %false = arith.constant false
  %earlier = llvm.atomicrmw add %started_at, %c1 monotonic : !ptr, i64
  %thread = arith.addi %earlier, %c1 : i64
  llvm.br ^wait(%c0 : i64)
^wait(%seen: i64):
  %epoch = llvm.call @spin(%epoch_at, %seen, %false) : (!ptr, i64, i1) -> i64
  %idle = arith.cmpi eq, %epoch, %seen : i64
  scf.if %idle {
    llvm.call @sleep_during(%pool, %seen) : (!ptr, i64) -> ()
  } else {
    llvm.call @help(%pool, %thread) : (!ptr, i64) -> ()
  }
  %stopping = llvm.load %stopping_at atomic acquire {alignment = 8} : !ptr -> i64
  %stop = arith.cmpi ne, %stopping, %c0 : i64
  llvm.cond_br %stop, ^exit, ^wait(%epoch : i64)
^exit:
  llvm.return %pool : !ptr
}

llvm.func internal @deal_chunks(%pool: !ptr, %items: i64) {
  $fields
  %chunks_per_thread = arith.constant 16 : i64
  %threads = llvm.load %threads_at : !ptr -> i64
  %most = arith.muli %threads, %chunks_per_thread : i64
  %chunks = arith.minui %items, %most : i64
  llvm.store %items, %items_at : i64, !ptr
  llvm.store %chunks, %chunks_at : i64, !ptr
  %0 = llvm.atomicrmw add %unfinished_at, %chunks monotonic : !ptr, i64
  scf.for %owner = %c0 to %threads step %c1 : i64 {
    %next = arith.addi %owner, %c1 : i64
    %first = llvm.call @cut(%chunks, %owner, %threads) : (i64, i64, i64) -> i64
    %last = llvm.call @cut(%chunks, %next, %threads) : (i64, i64, i64) -> i64
    %count = arith.subi %last, %first : i64
    %ticket_at = llvm.getelementptr %tickets_at[%owner] : (!ptr, i64) -> !ptr, !llvm.array<8 x i64>
    llvm.store %count, %ticket_at atomic release {alignment = 8} : i64, !ptr
  }
  llvm.return
}

// Calls task(buffers, begin, end, workspace) over every item below `items`. Each thread has its own
// `size` bytes of `workspace`. With no pool, or one that another caller holds, the caller does all.
llvm.func @stepwell_parallel_for(%pool: !ptr, %task: !ptr, %buffers: !ptr, %workspace: !ptr,
                                 %size: i64, %items: i64) {
  $fields
  %true = arith.constant true
  %null = llvm.mlir.zero : !ptr
  %absent = llvm.icmp "eq" %pool, %null : !ptr
  llvm.cond_br %absent, ^alone, ^acquire
^acquire:
  %was_busy = llvm.atomicrmw xchg %busy_at, %c1 acquire : !ptr, i64
  %held = arith.cmpi ne, %was_busy, %c0 : i64
  llvm.cond_br %held, ^alone, ^fork
^alone:
  llvm.call %task(%buffers, %c0, %items, %workspace) : !ptr, (!ptr, i64, i64, !ptr) -> ()
  llvm.return
^fork:
  llvm.store %task, %task_at : !ptr, !ptr
  llvm.store %buffers, %buffers_at : !ptr, !ptr
  llvm.store %workspace, %workspace_at : !ptr, !ptr
  llvm.store %size, %workspace_size_at : i64, !ptr
  $note_floats
  llvm.call @deal_chunks(%pool, %items) : (!ptr, i64) -> ()
  llvm.call @wake_workers(%pool) : (!ptr) -> ()
  llvm.call @help(%pool, %c0) : (!ptr, i64) -> ()
  llvm.br ^join
^join:
  %unfinished = llvm.call @spin(%unfinished_at, %c0, %true) : (!ptr, i64, i1) -> i64
  %joined = arith.cmpi eq, %unfinished, %c0 : i64
  llvm.cond_br %joined, ^release, ^give_way
^give_way:  // the thread that holds the last chunk may be waiting for this CPU
  %0 = llvm.call @sched_yield() : () -> i32
  llvm.br ^join
^release:
  llvm.store %c0, %busy_at atomic release {alignment = 8} : i64, !ptr
  llvm.return
}

llvm.func @stepwell_pool_threads(%pool: !ptr) -> i64 {
  $fields
  %threads = llvm.load %threads_at : !ptr -> i64
  llvm.return %threads : i64
}

// Ends the workers of a pool that has no job, and frees it. A worker's pthread_t follows its
// ticket, and is 0 if it never started.
llvm.func @stepwell_pool_stop(%pool: !ptr) {
  $fields
  %null = llvm.mlir.zero : !ptr
  llvm.store %c1, %stopping_at atomic release {alignment = 8} : i64, !ptr
  llvm.call @wake_workers(%pool) : (!ptr) -> ()
  %threads = llvm.load %threads_at : !ptr -> i64
  scf.for %worker = %c1 to %threads step %c1 : i64 {
    %handle_at = llvm.getelementptr %tickets_at[%worker, 1] : (!ptr, i64) -> !ptr, !llvm.array<8 x i64>
    %handle = llvm.load %handle_at : !ptr -> i64
    %started = arith.cmpi ne, %handle, %c0 : i64
    scf.if %started {
      %0 = llvm.call @pthread_join(%handle, %null) : (i64, !ptr) -> i32
    }
  }
  %1 = llvm.call @pthread_cond_destroy(%wake_at) : (!ptr) -> i32
  %2 = llvm.call @pthread_mutex_destroy(%mutex_at) : (!ptr) -> i32
  llvm.call @free(%pool) : (!ptr) -> ()
  llvm.return
}

// A pool of `threads` threads, the caller among them. Null if memory or threads run out.
llvm.func @stepwell_pool_start(%threads: i64) -> !ptr {
  %null = llvm.mlir.zero : !ptr
  %line = arith.constant 64 : i64
  %header = arith.constant $header_lines : i64
  %lines = arith.addi %header, %threads : i64
  %size = arith.muli %lines, %line : i64
  %pool = llvm.call @aligned_alloc(%line, %size) : (i64, i64) -> !ptr
  %failed = llvm.icmp "eq" %pool, %null : !ptr
  llvm.cond_br %failed, ^fail, ^start
^fail:
  llvm.return %null : !ptr
^start:
  $fields
  %ok = arith.constant 0 : i32
  %0 = llvm.call @memset(%pool, %ok, %size) : (!ptr, i32, i64) -> !ptr
  llvm.store %threads, %threads_at : i64, !ptr
  %1 = llvm.call @pthread_mutex_init(%mutex_at, %null) : (!ptr, !ptr) -> i32
  %2 = llvm.call @pthread_cond_init(%wake_at, %null) : (!ptr, !ptr) -> i32
  %entry = llvm.mlir.addressof @work : !ptr
  %errors = scf.for %worker = %c1 to %threads step %c1 iter_args(%so_far = %ok) -> i32 : i64 {
    %handle_at = llvm.getelementptr %tickets_at[%worker, 1] : (!ptr, i64) -> !ptr, !llvm.array<8 x i64>
    %error = llvm.call @pthread_create(%handle_at, %null, %entry, %pool) : (!ptr, !ptr, !ptr, !ptr) -> i32
    %refused = arith.cmpi ne, %error, %ok : i32
    scf.if %refused {
      llvm.store %c0, %handle_at : i64, !ptr
    }
    %all = arith.ori %so_far, %error : i32
    scf.yield %all : i32
  }
  %complete = arith.cmpi eq, %errors, %ok : i32
  llvm.cond_br %complete, ^started, ^give_up
^started:
  llvm.return %pool : !ptr
^give_up:
  llvm.call @stepwell_pool_stop(%pool) : (!ptr) -> ()
  llvm.br ^fail
}
