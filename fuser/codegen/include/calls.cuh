// Long and uncommon functions, as calls. Inlined for each lane, they would take most of a kernel's compile time.
#pragma once

namespace fuser {

#define FUSER_CALL(name)                                                         \
  template <class T, class... Rest> FUSER_COLD T call_##name(T x, Rest... rest) { \
    if constexpr (sizeof(T) == 4) return name##f(x, T(rest)...);                 \
    else return name(x, T(rest)...);                                             \
  }

FUSER_CALL(acosh) FUSER_CALL(asinh) FUSER_CALL(atanh) FUSER_CALL(tan) FUSER_CALL(atan2) FUSER_CALL(fmod)
FUSER_CALL(erfc) FUSER_CALL(erfinv) FUSER_CALL(erfcinv) FUSER_CALL(lgamma)

#undef FUSER_CALL

}  // namespace fuser
