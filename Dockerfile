# Any image with Python 3.11 or newer, pip 22.3 or newer, and /bin/sh.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG PIP_INDEX_URL
COPY . /src
# With wheels in dist/wheelhouse the build needs no network; see docs/image.md. NumPy's own tests
# are large. Bytecode goes by hash, since a file's time can shift between layers; as under pip, a
# library's file for another Python version may fail to compile.
RUN if [ -d /src/dist/wheelhouse ]; then \
        export PIP_NO_INDEX=1 PIP_FIND_LINKS=/src/dist/wheelhouse; echo offline; \
    fi > /build-mode \
    && python3 -m venv --without-pip /opt/serviced-sched \
    && python3 -m pip --python /opt/serviced-sched install --no-cache-dir --no-compile /src \
    && find /opt/serviced-sched -path '*/numpy/*' -name tests -prune -exec rm -r {} + \
    && { python3 -m compileall -q -j 0 --invalidation-mode checked-hash /opt/serviced-sched/lib \
        || true; }

FROM ${BASE}
ENV PATH=/opt/serviced-sched/bin:$PATH \
    SERVICED_SCHED_DATA_DIR=/var/lib/serviced-sched
ENTRYPOINT ["serviced-sched"]
CMD ["agent"]
# The cluster network's tools, and rsync for moving volumes. Without --no-install-recommends,
# wireguard-tools brings a kernel. A build with no network, or on a base with no apt, takes them
# from the base.
COPY --from=build /build-mode /usr/share/serviced-sched/build-mode
RUN if [ ! -s /usr/share/serviced-sched/build-mode ] && command -v apt-get; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            conntrack iproute2 iptables nftables rsync util-linux wireguard-go wireguard-tools \
        && rm -r /var/lib/apt/lists/*; \
    fi
# The official images ship the standard library without bytecode, and a read-only root would have
# it compiled again at every start.
RUN python3 -m compileall -q -j 0 -x '/(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo 'serviced-sched:x:10001:10001::/var/lib/serviced-sched:/bin/false' >> /etc/passwd \
    && echo 'serviced-sched:x:10001:' >> /etc/group \
    && mkdir -p /var/lib/serviced-sched \
    && chown 10001:10001 /var/lib/serviced-sched
VOLUME /var/lib/serviced-sched
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# Last, so that a change to the source makes only this layer again. Root owns the files.
COPY --from=build /opt/serviced-sched /opt/serviced-sched
