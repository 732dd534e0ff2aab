; The functions of `rlx/samplers.py`. Each takes the address of a generator's state, and uses up
; the same random bits as the method that it is named after. Those of `Generator` are NumPy's own.

declare double @random_uniform(ptr, double, double)
declare double @random_normal(ptr, double, double)
declare double @random_lognormal(ptr, double, double)
declare double @random_exponential(ptr, double)
declare double @random_gamma(ptr, double, double)
declare double @random_beta(ptr, double, double)
declare i64 @random_poisson(ptr, double)
declare i64 @random_geometric(ptr, double)
declare i64 @random_binomial(ptr, double, i64, ptr)
declare i64 @random_bounded_uint64(ptr, i64, i64, i64, i1 zeroext)
; The C library's, as rlx's own may round another way.
declare double @sampler_log(double)
declare double @sampler_exp(double)

; NumPy's `bitgen_t` has the state, and then functions that give 64 bits, 32 bits and a double.
define internal double @next_double(ptr %bits) {
  %state = load ptr, ptr %bits
  %place = getelementptr ptr, ptr %bits, i64 3
  %next = load ptr, ptr %place
  %x = call double %next(ptr %state)
  ret double %x
}

define internal double @Generator_uniform(ptr %bits, double %low, double %high) {
entry:
  %width = fsub double %high, %low
  %is.zero = fcmp oeq double %low, 0.0
  br i1 %is.zero, label %scaled, label %shifted
scaled:
  %unit = call double @next_double(ptr %bits)
  %product = fmul double %width, %unit
  ret double %product
shifted:
  %x = call double @random_uniform(ptr %bits, double %low, double %width)
  ret double %x
}

define internal i64 @Generator_integers(ptr %bits, i64 %low, i64 %high) {
  %count = sub i64 %high, %low
  %range = sub i64 %count, 1
  %x = call i64 @random_bounded_uint64(ptr %bits, i64 %low, i64 %range, i64 0, i1 zeroext false)
  ret i64 %x
}

define internal i64 @Generator_binomial(ptr %bits, i64 %n, double %p) {
  ; Room for the tables that NumPy keeps between draws with the same parameters.
  %tables = alloca [64 x i64]
  store i64 0, ptr %tables
  %x = call i64 @random_binomial(ptr %bits, double %p, i64 %n, ptr %tables)
  ret i64 %x
}

; A `RandomState` has the address of its `bitgen_t`, whether it has a spare Gaussian, and that one.
%Legacy = type { ptr, i32, double }

define internal double @RandomState_uniform(ptr %legacy, double %low, double %high) {
  %bits = load ptr, ptr %legacy
  %x = call double @Generator_uniform(ptr %bits, double %low, double %high)
  ret double %x
}

define internal i64 @RandomState_poisson(ptr %legacy, double %mean) {
  %bits = load ptr, ptr %legacy
  %x = call i64 @random_poisson(ptr %bits, double %mean)
  ret i64 %x
}

; The fewest low bits that hold `%x`, as a mask.
define internal i64 @mask_of(i64 %x) {
  %odd = or i64 %x, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %odd, i1 true)
  %mask = lshr i64 -1, %zeros
  ret i64 %mask
}

define internal i64 @RandomState_randint(ptr %legacy, i64 %low, i64 %high) {
  %bits = load ptr, ptr %legacy
  %count = sub i64 %high, %low
  %range = sub i64 %count, 1
  %mask = call i64 @mask_of(i64 %range)
  %x = call i64 @random_bounded_uint64(ptr %bits, i64 %low, i64 %range, i64 %mask, i1 zeroext true)
  ret i64 %x
}

define internal double @signed_unit(ptr %bits) {
  %unit = call double @next_double(ptr %bits)
  %twice = fmul double %unit, 2.0
  %x = fsub double %twice, 1.0
  ret double %x
}

; Marsaglia's polar method, which gives two numbers at a time.
define internal double @legacy_gaussian(ptr %legacy) {
entry:
  %bits = load ptr, ptr %legacy
  %flag.at = getelementptr %Legacy, ptr %legacy, i32 0, i32 1
  %spare.at = getelementptr %Legacy, ptr %legacy, i32 0, i32 2
  %flag = load i32, ptr %flag.at
  %has.spare = icmp ne i32 %flag, 0
  br i1 %has.spare, label %reuse, label %try
reuse:
  %spare = load double, ptr %spare.at
  store i32 0, ptr %flag.at
  store double 0.0, ptr %spare.at
  ret double %spare
try:
  %x = call double @signed_unit(ptr %bits)
  %y = call double @signed_unit(ptr %bits)
  %xx = fmul double %x, %x
  %yy = fmul double %y, %y
  %square = fadd double %xx, %yy
  %is.outside = fcmp oge double %square, 1.0
  %is.centre = fcmp oeq double %square, 0.0
  %is.rejected = or i1 %is.outside, %is.centre
  br i1 %is.rejected, label %try, label %found
found:
  %log = call double @sampler_log(double %square)
  %doubled = fmul double -2.0, %log
  %ratio = fdiv double %doubled, %square
  %factor = call double @llvm.sqrt.f64(double %ratio)
  %later = fmul double %factor, %x
  store double %later, ptr %spare.at
  store i32 1, ptr %flag.at
  %now = fmul double %factor, %y
  ret double %now
}

define internal double @RandomState_normal(ptr %legacy, double %location, double %scale) {
  %standard = call double @legacy_gaussian(ptr %legacy)
  %scaled = fmul double %scale, %standard
  %x = fadd double %location, %scaled
  ret double %x
}

define internal double @RandomState_lognormal(ptr %legacy, double %mean, double %sigma) {
  %normal = call double @RandomState_normal(ptr %legacy, double %mean, double %sigma)
  %x = call double @sampler_exp(double %normal)
  ret double %x
}

define internal double @waiting_time(double %unit) {
  %rest = fsub double 1.0, %unit
  %log = call double @sampler_log(double %rest)
  %x = fneg double %log
  ret double %x
}

define internal double @RandomState_exponential(ptr %legacy, double %scale) {
  %bits = load ptr, ptr %legacy
  %unit = call double @next_double(ptr %bits)
  %standard = call double @waiting_time(double %unit)
  %x = fmul double %scale, %standard
  ret double %x
}

; A `random.Random` has the position of its next word, and the Mersenne Twister's 624 words.
define internal void @twist(ptr %words) noinline {
entry:
  br label %step
step:
  %i = phi i32 [0, %entry], [%next, %step]
  %next = add i32 %i, 1
  %beside = urem i32 %next, 624
  %ahead = add i32 %i, 397
  %far = urem i32 %ahead, 624
  %own.at = getelementptr i32, ptr %words, i32 %i
  %beside.at = getelementptr i32, ptr %words, i32 %beside
  %far.at = getelementptr i32, ptr %words, i32 %far
  %own = load i32, ptr %own.at
  %neighbour = load i32, ptr %beside.at
  %distant = load i32, ptr %far.at
  %top = and i32 %own, -2147483648
  %rest = and i32 %neighbour, 2147483647
  %joined = or i32 %top, %rest
  %half = lshr i32 %joined, 1
  %is.odd = trunc i32 %joined to i1
  %matrix = select i1 %is.odd, i32 -1727483681, i32 0
  %mixed = xor i32 %half, %matrix
  %new = xor i32 %mixed, %distant
  store i32 %new, ptr %own.at
  %more = icmp ult i32 %next, 624
  br i1 %more, label %step, label %done
done:
  ret void
}

; It has no lock, so the position is read once: another thread cannot lead this one astray.
define internal i64 @next_word(ptr %twister) {
entry:
  %words = getelementptr i32, ptr %twister, i64 1
  %position = load atomic i32, ptr %twister unordered, align 4
  %is.spent = icmp uge i32 %position, 624
  br i1 %is.spent, label %refill, label %take
refill:
  call void @twist(ptr %words)
  br label %take
take:
  %i = phi i32 [%position, %entry], [0, %refill]
  %next = add i32 %i, 1
  store atomic i32 %next, ptr %twister unordered, align 4
  %place = getelementptr i32, ptr %words, i32 %i
  %a = load i32, ptr %place
  %a.shifted = lshr i32 %a, 11
  %b = xor i32 %a, %a.shifted
  %b.shifted = shl i32 %b, 7
  %b.masked = and i32 %b.shifted, -1658038656
  %c = xor i32 %b, %b.masked
  %c.shifted = shl i32 %c, 15
  %c.masked = and i32 %c.shifted, -272236544
  %d = xor i32 %c, %c.masked
  %d.shifted = lshr i32 %d, 18
  %e = xor i32 %d, %d.shifted
  %word = zext i32 %e to i64
  ret i64 %word
}

define internal double @Random_uniform(ptr %twister, double %low, double %high) {
  %first = call i64 @next_word(ptr %twister)
  %second = call i64 @next_word(ptr %twister)
  %upper = lshr i64 %first, 5
  %lower = lshr i64 %second, 6
  %moved = shl i64 %upper, 26
  %all = or i64 %moved, %lower
  %whole = sitofp i64 %all to double
  %unit = fmul double %whole, 0x3CA0000000000000
  %width = fsub double %high, %low
  %scaled = fmul double %width, %unit
  %x = fadd double %low, %scaled
  ret double %x
}

define internal double @Random_expovariate(ptr %twister, double %rate) {
  %unit = call double @Random_uniform(ptr %twister, double 0.0, double 1.0)
  %standard = call double @waiting_time(double %unit)
  %x = fdiv double %standard, %rate
  ret double %x
}

; It draws as many bits as the count of choices has, until they are less than that.
define internal i64 @Random_randrange(ptr %twister, i64 %low, i64 %high) {
entry:
  %count = sub i64 %high, %low
  %zeros = call i64 @llvm.ctlz.i64(i64 %count, i1 false)
  %unused = and i64 %zeros, 31
  %is.long = icmp ult i64 %zeros, 32
  br label %try
try:
  %first = call i64 @next_word(ptr %twister)
  %short = lshr i64 %first, %unused
  br i1 %is.long, label %more, label %test
more:
  %second = call i64 @next_word(ptr %twister)
  %top = lshr i64 %second, %unused
  %moved = shl i64 %top, 32
  %long = or i64 %moved, %first
  br label %test
test:
  %drawn = phi i64 [%short, %try], [%long, %more]
  %fits = icmp ult i64 %drawn, %count
  br i1 %fits, label %done, label %try
done:
  %x = add i64 %low, %drawn
  ret i64 %x
}
