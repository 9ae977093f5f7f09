// What the packages ask a Grafana server about its data sources.
import { getDataSourceSrv } from "@grafana/runtime";

export const getDataSourceInstance = (...reference) => getDataSourceSrv().get(...reference);
export const getDataSourceInstanceSettings = async (...reference) => getDataSourceSrv().getInstanceSettings(...reference);
export const getDataSourceInstanceList = async () => getDataSourceSrv().getList();
export const getDefaultDataSourceInstanceListItem = async (list) => list.find((each) => each.isDefault);
