# OHIF for the trial, from the release that the tests use.
FROM node:26-slim AS release
WORKDIR /ohif
RUN npm pack @ohif/app@3.13.2 && tar -xzf ./*.tgz --exclude '*.map'

FROM nginxinc/nginx-unprivileged:1.28-alpine
COPY --from=release /ohif/package/dist /usr/share/nginx/html
# A checkout may be private to its owner, and nginx runs as another user.
COPY --chmod=644 app-config.js /usr/share/nginx/html/
COPY --chmod=644 nginx.conf /etc/nginx/conf.d/default.conf
