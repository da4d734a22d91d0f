// Keeps <format> out of g++ 14's other headers. Nothing here uses it, and a precompiled header
// cannot hold its instances, so every build would spend half a second on them.
#define _GLIBCXX_FORMAT
#define _GLIBCXX_CHRONO_IO_H
#define __cpp_lib_print 0
#define _GLIBCXX_THREAD  // These two are the part of <thread> that the simulator needs.
#include <bits/std_thread.h>
#include <bits/this_thread_sleep.h>
