; What every native program shares: the way in from Python and back, Ctrl-C, and the threads.
; It needs nothing of the system but CPython's own portable locks and threads.
; `support.py` fills in the names that start with a dollar sign.

; One call in progress:
;   0 the flag that loops watch     1 a status other than zero, once the call is to end
;   2 the list that it was given    3 Python's state for its thread, while it does without the GIL
;   4 how many threads it may use   5 the bytes of scratch memory that each of them has
%Call = type { ptr, i32, ptr, ptr, i64, i64 }

; One thread, on a cache line of its own:
;   0 the tasks that are left of its share, and in the upper half how many threads share the job
;   1 whether it is asleep          2 the lock that it sleeps on
%Seat = type { i64, i32, ptr, [104 x i8] }

; The job that the threads are on: its call, scratch memory, record, function and count of tasks.
%Job = type { ptr, ptr, ptr, ptr, i64 }

@rlx_seats = global [$seats x %Seat] zeroinitializer, align 128
@rlx_main_thread = global $ident 0
@rlx_busy = global i32 0, align 128
@job = internal global %Job zeroinitializer, align 128
@finished = internal global i64 0, align 128
; Set every so often, and cleared by the main thread when it has looked for signals.
@due = internal global i64 0, align 128

@name = private constant [7 x i8] c"native\00"
@format = private constant [3 x i8] c"LO\00"
@rlx_method = global { ptr, ptr, i32, ptr } { ptr @name, ptr @enter, i32 8, ptr null }

declare ptr @PyList_GetItem(ptr, i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare $ident @PyThread_get_thread_ident()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @$yield()

define internal ptr @data(ptr %array) {
  %place = getelementptr i8, ptr %array, i64 $data
  %data = load ptr, ptr %place
  ret ptr %data
}

; Python's way in. `%self` is an array of: the program's main function, how many of the arrays must
; be in C order, whether to keep the GIL, and fields 4 and 5 of the call. The list has the arrays,
; of which the last is scratch memory, and then the function that runs host steps.
; The result is the program's status, or 3 if an array is in another order. At 2, Python raises.
define internal ptr @enter(ptr %self, ptr %list) {
entry:
  %settings = call ptr @data(ptr %self)
  %all = load { ptr, i64, i64, i64, i64 }, ptr %settings
  %main = extractvalue { ptr, i64, i64, i64, i64 } %all, 0
  %checked = extractvalue { ptr, i64, i64, i64, i64 } %all, 1
  %keeps = extractvalue { ptr, i64, i64, i64, i64 } %all, 2
  %threads = extractvalue { ptr, i64, i64, i64, i64 } %all, 3
  %bytes = extractvalue { ptr, i64, i64, i64, i64 } %all, 4
  %length = call i64 @PyList_Size(ptr %list)
  %count = sub i64 %length, 1
  %call = alloca %Call
  %arrays = alloca ptr, i64 %count
  br label %gather
gather:
  %i = phi i64 [0, %entry], [%next, %fits]
  %array = call ptr @PyList_GetItem(ptr %list, i64 %i)
  %address = call ptr @data(ptr %array)
  %slot = getelementptr ptr, ptr %arrays, i64 %i
  store ptr %address, ptr %slot
  %flags.at = getelementptr i8, ptr %array, i64 $flags
  %flags = load i32, ptr %flags.at
  %is.ordered = trunc i32 %flags to i1
  %is.free = icmp sge i64 %i, %checked
  %is.fit = or i1 %is.ordered, %is.free
  br i1 %is.fit, label %fits, label %answer
fits:
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %gather, label %start
start:
  %stop = getelementptr %Call, ptr %call, i32 0, i32 1
  %me = call $ident @PyThread_get_thread_ident()
  %first = load $ident, ptr @rlx_main_thread
  %is.main = icmp eq $ident %me, %first
  %is.brief = icmp ne i64 %keeps, 0
  %unless.brief = select i1 %is.brief, ptr %stop, ptr @due
  %flag = select i1 %is.main, ptr %unless.brief, ptr %stop
  %c0 = insertvalue %Call zeroinitializer, ptr %flag, 0
  %c2 = insertvalue %Call %c0, ptr %list, 2
  %c4 = insertvalue %Call %c2, i64 %threads, 4
  %c5 = insertvalue %Call %c4, i64 %bytes, 5
  store %Call %c5, ptr %call
  br i1 %is.brief, label %run, label %release
release:
  call void @release_gil(ptr %call)
  br label %run
run:
  %status = call i32 %main(ptr %call, ptr %address, ptr %arrays)
  br i1 %is.brief, label %ran, label %acquire
acquire:
  call void @acquire_gil(ptr %call)
  br label %ran
ran:
  %has.raised = icmp eq i32 %status, 2
  br i1 %has.raised, label %raise, label %answer
raise:
  ret ptr null
answer:
  %code = phi i32 [3, %gather], [%status, %ran]
  %wide = zext i32 %code to i64
  %result = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %result
}

define internal void @release_gil(ptr %call) {
  %place = getelementptr %Call, ptr %call, i32 0, i32 3
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %place
  ret void
}

define internal void @acquire_gil(ptr %call) {
  %place = getelementptr %Call, ptr %call, i32 0, i32 3
  %state = load ptr, ptr %place
  call void @PyEval_RestoreThread(ptr %state)
  ret void
}

define i32 @rlx_host(ptr %call, i64 %number) {
  call void @acquire_gil(ptr %call)
  %place = getelementptr %Call, ptr %call, i32 0, i32 2
  %list = load ptr, ptr %place
  %length = call i64 @PyList_Size(ptr %list)
  %last = sub i64 %length, 1
  %function = call ptr @PyList_GetItem(ptr %list, i64 %last)
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @format, i64 %number, ptr %list)
  call void @Py_DecRef(ptr %result)
  call void @release_gil(ptr %call)
  %has.raised = icmp eq ptr %result, null
  %status = select i1 %has.raised, i32 2, i32 0
  ret i32 %status
}

; Sleep, unless `%word` is no longer `%seen`. Whoever changes it calls `@wake` afterwards.
define internal void @sleep(ptr %seat, ptr %word, i64 %seen) {
entry:
  %asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %now = load atomic i64, ptr %word seq_cst, align 8
  %is.same = icmp eq i64 %now, %seen
  br i1 %is.same, label %wait, label %cancel
cancel:
  %was = atomicrmw xchg ptr %asleep, i32 0 seq_cst
  %is.woken = icmp eq i32 %was, 0
  br i1 %is.woken, label %wait, label %done
wait:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %done
done:
  ret void
}

define internal void @wake(ptr %seat) {
entry:
  %asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %seen = load atomic i32, ptr %asleep seq_cst, align 4
  %may.sleep = icmp ne i32 %seen, 0
  br i1 %may.sleep, label %claim, label %done
claim:
  %was = atomicrmw xchg ptr %asleep, i32 0 seq_cst
  %is.asleep = icmp ne i32 %was, 0
  br i1 %is.asleep, label %release, label %done
release:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; A thread that sets `@due` a while after each time it is cleared. The caller of a job needs no
; lock, so this thread has that of the first seat.
define void @rlx_tick(ptr %seat) {
entry:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock.at
  br label %again
again:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 $tick, i32 0)
  store atomic i64 -1, ptr @due seq_cst, align 8
  call void @sleep(ptr %seat, ptr @due, i64 -1)
  br label %again
}

; Whether a long loop is to end. Only the main thread can run Python's signal handlers.
define i32 @rlx_poll(ptr %call) {
entry:
  %stop = getelementptr %Call, ptr %call, i32 0, i32 1
  %status = load atomic i32, ptr %stop monotonic, align 4
  %me = call $ident @PyThread_get_thread_ident()
  %first = load $ident, ptr @rlx_main_thread
  %is.main = icmp eq $ident %me, %first
  %is.running = icmp eq i32 %status, 0
  %looks = and i1 %is.main, %is.running
  br i1 %looks, label %look, label %done
look:
  call void @acquire_gil(ptr %call)
  %raised = call i32 @PyErr_CheckSignals()
  call void @release_gil(ptr %call)
  %is.calm = icmp eq i32 %raised, 0
  br i1 %is.calm, label %calm, label %interrupted
calm:
  store atomic i64 0, ptr @due seq_cst, align 8
  call void @wake(ptr @rlx_seats)
  br label %done
interrupted:
  atomicrmw max ptr %stop, i32 2 monotonic
  ret i32 2
done:
  ret i32 %status
}

; Do the tasks of thread `%me`, and then any that the others have left. A thread keeps its share
; from job to job, so the data of a repeated step stays in its cache.
define internal void @work(i64 %me, i64 %threads) {
entry:
  br label %seat
seat:
  %turn = phi i64 [0, %entry], [%next, %counted]
  %sum = add i64 %me, %turn
  %owner = urem i64 %sum, %threads
  %word = getelementptr %Seat, ptr @rlx_seats, i64 %owner
  br label %look
look:
  %mine = phi i64 [0, %seat], [%mine, %claim], [%more, %ran]
  %seen = load atomic i64, ptr %word monotonic, align 8
  %left = and i64 %seen, 4294967295
  %sharers = lshr i64 %seen, 32
  %has.task = icmp ne i64 %left, 0
  %is.mine = icmp eq i64 %sharers, %threads
  %may.claim = and i1 %has.task, %is.mine
  br i1 %may.claim, label %claim, label %drained
claim:
  %fewer = sub i64 %seen, 1
  %outcome = cmpxchg ptr %word, i64 %seen, i64 %fewer acquire monotonic
  %has.claimed = extractvalue { i64, i1 } %outcome, 1
  br i1 %has.claimed, label %claimed, label %look
claimed:
  ; A job cannot end while one of its tasks is claimed, so only now is it safe to read.
  %job = load %Job, ptr @job
  %call = extractvalue %Job %job, 0
  %stop = getelementptr %Call, ptr %call, i32 0, i32 1
  %earlier = load atomic i32, ptr %stop monotonic, align 4
  %is.wanted = icmp eq i32 %earlier, 0
  br i1 %is.wanted, label %run, label %ran
run:
  %scratch = extractvalue %Job %job, 1
  %record = extractvalue %Job %job, 2
  %function = extractvalue %Job %job, 3
  %count = extractvalue %Job %job, 4
  %bytes.at = getelementptr %Call, ptr %call, i32 0, i32 5
  %bytes = load i64, ptr %bytes.at
  %start = mul i64 %me, %bytes
  %own = getelementptr i8, ptr %scratch, i64 %start
  %after = add i64 %owner, 1
  %end = call i64 @first_task(i64 %after, i64 %count, i64 %threads)
  %task = sub i64 %end, %left
  %status = call i32 %function(ptr %call, ptr %own, ptr %record, i64 %task)
  %has.failed = icmp ne i32 %status, 0
  br i1 %has.failed, label %failed, label %ran
failed:
  atomicrmw max ptr %stop, i32 %status monotonic
  br label %ran
ran:
  %more = add i64 %mine, 1
  br label %look
drained:
  %has.worked = icmp ne i64 %mine, 0
  br i1 %has.worked, label %report, label %counted
report:
  atomicrmw add ptr @finished, i64 %mine release
  br label %counted
counted:
  %next = add i64 %turn, 1
  %is.over = icmp eq i64 %next, %threads
  br i1 %is.over, label %done, label %seat
done:
  ret void
}

define internal i64 @first_task(i64 %thread, i64 %count, i64 %threads) {
  %scaled = mul i64 %thread, %count
  %first = udiv i64 %scaled, %threads
  ret i64 %first
}

; Whether `%word` still has the bits `%seen` after a moment. If so, any other thread that wants
; this core gets it, as BLAS's threads may.
define internal i1 @lingers(ptr %word, i64 %seen) {
entry:
  br label %look
look:
  %i = phi i64 [0, %entry], [%next, %same]
  %now = load atomic i64, ptr %word monotonic, align 8
  %is.same = icmp eq i64 %now, %seen
  br i1 %is.same, label %same, label %changed
same:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, $looks
  br i1 %more, label %look, label %yield
yield:
  call i32 @$yield()
  ret i1 true
changed:
  ret i1 false
}

; A worker. Jobs often follow each other closely, so it stays awake for a while after each.
define void @rlx_serve(ptr %seat) {
entry:
  %address = ptrtoint ptr %seat to i64
  %base = ptrtoint ptr @rlx_seats to i64
  %distance = sub i64 %address, %base
  %me = udiv i64 %distance, 128
  br label %look
look:
  %waited = phi i64 [0, %entry], [0, %work], [%longer, %wait], [0, %sleep]
  %seen = load atomic i64, ptr %seat monotonic, align 8
  %left = and i64 %seen, 4294967295
  %has.task = icmp ne i64 %left, 0
  br i1 %has.task, label %work, label %idle
work:
  %threads = lshr i64 %seen, 32
  call void @work(i64 %me, i64 %threads)
  br label %look
idle:
  %is.tired = icmp ugt i64 %waited, $patience
  br i1 %is.tired, label %sleep, label %wait
wait:
  call i1 @lingers(ptr %seat, i64 %seen)
  %longer = add i64 %waited, 1
  br label %look
sleep:
  call void @sleep(ptr %seat, ptr %seat, i64 %seen)
  br label %look
}

; Run `%count` tasks. The caller does them all if that `%pays` better, or if the threads are busy.
define i32 @rlx_share(ptr %call, ptr %function, ptr %record, i64 %count, i1 %pays, ptr %scratch) {
entry:
  %most.at = getelementptr %Call, ptr %call, i32 0, i32 4
  %most = load i64, ptr %most.at
  %threads = call i64 @llvm.smin(i64 %most, i64 %count)
  %are.several = icmp sgt i64 %threads, 1
  %is.shared = and i1 %pays, %are.several
  br i1 %is.shared, label %try, label %alone
try:
  %was.busy = atomicrmw xchg ptr @rlx_busy, i32 1 acquire
  %is.free = icmp eq i32 %was.busy, 0
  br i1 %is.free, label %announce, label %alone
alone:
  %task = phi i64 [0, %entry], [0, %try], [%following, %one]
  %status = phi i32 [0, %entry], [0, %try], [%outcome, %one]
  %is.left = icmp slt i64 %task, %count
  %is.well = icmp eq i32 %status, 0
  %goes.on = and i1 %is.left, %is.well
  br i1 %goes.on, label %one, label %over
one:
  %outcome = call i32 %function(ptr %call, ptr %scratch, ptr %record, i64 %task)
  %following = add i64 %task, 1
  br label %alone
over:
  ret i32 %status
announce:
  %j0 = insertvalue %Job poison, ptr %call, 0
  %j1 = insertvalue %Job %j0, ptr %scratch, 1
  %j2 = insertvalue %Job %j1, ptr %record, 2
  %j3 = insertvalue %Job %j2, ptr %function, 3
  %j4 = insertvalue %Job %j3, i64 %count, 4
  store %Job %j4, ptr @job
  store atomic i64 0, ptr @finished monotonic, align 8
  %sharers = shl i64 %threads, 32
  br label %deal
deal:
  %thread = phi i64 [0, %announce], [%after, %deal]
  %start = phi i64 [0, %announce], [%end, %deal]
  %after = add i64 %thread, 1
  %end = call i64 @first_task(i64 %after, i64 %count, i64 %threads)
  %tasks = sub i64 %end, %start
  %share = or i64 %sharers, %tasks
  %seat = getelementptr %Seat, ptr @rlx_seats, i64 %thread
  store atomic i64 %share, ptr %seat release, align 8
  %deals = icmp ult i64 %after, %threads
  br i1 %deals, label %deal, label %dealt
dealt:
  fence seq_cst
  br label %rouse
rouse:
  %worker = phi i64 [1, %dealt], [%other, %rouse]
  %place = getelementptr %Seat, ptr @rlx_seats, i64 %worker
  call void @wake(ptr %place)
  %other = add i64 %worker, 1
  %rouses = icmp ult i64 %other, %threads
  br i1 %rouses, label %rouse, label %join
join:
  call void @work(i64 0, i64 %threads)
  br label %wait
wait:
  %finished = load atomic i64, ptr @finished acquire, align 8
  %is.done = icmp eq i64 %finished, %count
  br i1 %is.done, label %done, label %linger
linger:
  call i1 @lingers(ptr @finished, i64 %finished)
  %flag.at = load ptr, ptr %call
  %flag = load atomic i32, ptr %flag.at monotonic, align 4
  %is.due = icmp ne i32 %flag, 0
  br i1 %is.due, label %poll, label %wait
poll:
  call i32 @rlx_poll(ptr %call)
  br label %wait
done:
  store atomic i32 0, ptr @rlx_busy release, align 4
  %stop = getelementptr %Call, ptr %call, i32 0, i32 1
  %result = load atomic i32, ptr %stop monotonic, align 4
  ret i32 %result
}
