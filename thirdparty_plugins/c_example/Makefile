# Builds example_kernel.so here, or with `make OUT=folder` there.
OUT ?= .
CFLAGS ?= -O2 -Wall -Wextra

$(OUT)/example_kernel.so: example_kernel.c example_kernel.cl ../caldgemm_plugin.h Makefile
	mkdir -p "$(OUT)"
	$(CC) $(CPPFLAGS) $(CFLAGS) -I.. -shared -fPIC -fvisibility=hidden -o "$@" $< $(LDFLAGS) $(LDLIBS)

clean:
	$(RM) "$(OUT)/example_kernel.so"

.PHONY: clean
